// Draws each chart in the colours of the reader's theme, with a label and a legend of the page's own.
const darkTheme = matchMedia("(prefers-color-scheme: dark)"), hasMouse = !matchMedia("(pointer: coarse)").matches;
const TIP_GAP = 14;

function themed(layout, width) {
  const colour = name => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  const lines = {gridcolor: colour("rule"), zerolinecolor: colour("rule")};
  return {
    font: {color: colour("text"), family: "system-ui, sans-serif", size: 12},
    paper_bgcolor: colour("ground"), plot_bgcolor: colour("ground"),
    margin: {l: 8, r: 8, t: 8, b: 8}, hovermode: "closest", width,
    ...structuredClone(layout),
    showlegend: false, dragmode: hasMouse && (layout.dragmode ?? false),  // a finger that drags must scroll the page
    xaxis: {...lines, ...structuredClone(layout.xaxis)}, yaxis: {...lines, ...structuredClone(layout.yaxis)},
  };
}

// On a dark ground, the larger value is the lighter one.
const withShades = trace => trace.colorscale ? {...trace, reversescale: darkTheme.matches && !isPrinting()} : trace;

// plotly.js cuts its labels at a chart's edge. So they are hidden, and their text goes into a box that wraps and stays inside.
function addTip(plot) {
  const tip = element("div", {className: "tip", role: "tooltip", hidden: true}), layer = plot.querySelector(".hoverlayer");
  let pointer = {clientX: 0, clientY: 0};

  function place() {
    const box = plot.getBoundingClientRect(), x = pointer.clientX - box.left, y = pointer.clientY - box.top;
    const beside = (at, size, room) => Math.max(0, at + TIP_GAP + size <= room ? at + TIP_GAP : Math.min(at - TIP_GAP, room) - size);
    tip.style.left = `${beside(x, tip.offsetWidth, box.width)}px`;
    tip.style.top = `${beside(y, tip.offsetHeight, box.height)}px`;
  }

  new MutationObserver(() => {
    const lines = [...layer.querySelectorAll("text")].flatMap(text => text.querySelector(".line") ? [...text.querySelectorAll(".line")] : [text]);
    tip.replaceChildren(...lines.map(line => element("div", {textContent: line.textContent.replaceAll("\u200b", "")})));
    tip.hidden = !lines.length;
    place();
  }).observe(layer, {childList: true, subtree: true});
  for (const type of ["pointermove", "pointerdown"]) plot.addEventListener(type, event => { pointer = event; place(); }, true);
  plot.append(tip);
}

// A legend of buttons, which the keyboard reaches.
function fillLegend(legend, traces, hidden, draw) {
  const named = new Map(traces.filter(trace => trace.name && trace.showlegend !== false).map(trace => [trace.name, trace]));
  legend.replaceChildren(...[...named].map(([name, trace]) => {
    const textContent = new DOMParser().parseFromString(name, "text/html").body.textContent;  // it was escaped for plotly.js
    const colour = trace.fillcolor ?? trace.marker?.color ?? trace.line?.color;
    const button = element("button", {ariaPressed: String(!hidden.has(name))}, swatch(colour), textContent);
    button.onclick = () => {
      button.ariaPressed = String(hidden.delete(name) || !hidden.add(name));
      draw();
    };
    return button;
  }));
}

for (const chart of report.charts) {
  const section = document.getElementById(chart.name), plot = section.querySelector(".plot");
  const choice = section.querySelector("select"), hidden = new Set();
  const drawPlot = (data, layout) => Plotly.react(plot, data.map(withShades), themed(layout, plot.clientWidth), {displayModeBar: false, showTips: false});
  const chosen = () => chart.data.filter(trace => !choice || trace.meta === choice.selectedIndex);
  const drawChosen = () => drawPlot(chosen().filter(trace => !hidden.has(trace.name)), {...chart.layout, height: chart.height});
  const draw = chart.name === "flame" ? makeFlame(section, chart.data[0], drawPlot) : drawChosen;
  draw();
  addTip(plot);
  const legend = element("div", {className: "legend"});
  const drawLegend = () => chart.layout.showlegend && fillLegend(legend, chosen(), hidden, draw);
  plot.before(legend);
  drawLegend();
  choice?.addEventListener("change", () => { draw(); drawLegend(); });
  redraws.push(draw);
}
darkTheme.addEventListener("change", redraw);
