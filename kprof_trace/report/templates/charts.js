// Draws each chart in the colours of the reader's theme.
const darkTheme = matchMedia("(prefers-color-scheme: dark)");

function themed(layout) {
  const colour = name => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  const lines = {gridcolor: colour("rule"), zerolinecolor: colour("rule")};
  return {
    font: {color: colour("text"), family: "system-ui, sans-serif", size: 12},
    paper_bgcolor: colour("ground"), plot_bgcolor: colour("ground"),
    margin: {l: 8, r: 8, t: 8, b: 8}, showlegend: false, hovermode: "closest", dragmode: false,
    legend: {orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal"},
    hoverlabel: {bgcolor: colour("panel"), bordercolor: colour("quiet"), font: {color: colour("text")}, align: "left"},
    ...structuredClone(layout),
    xaxis: {...lines, ...layout.xaxis}, yaxis: {...lines, ...layout.yaxis},
  };
}

// On a dark ground, the larger value is the lighter one.
const withShades = trace => trace.colorscale ? {...trace, reversescale: darkTheme.matches} : trace;

for (const chart of report.charts) {
  const section = document.getElementById(chart.name), plot = section.querySelector(".plot");
  const choice = section.querySelector("select");
  const drawPlot = (data, layout) => Plotly.react(plot, data.map(withShades), themed(layout), {displayModeBar: false, responsive: true});
  const drawChosen = () => drawPlot(chart.data.filter(trace => !choice || trace.meta === choice.selectedIndex), chart.layout);
  const draw = chart.name === "flame" ? makeFlame(section, chart.data[0], drawPlot) : drawChosen;
  draw();
  choice?.addEventListener("change", draw);
  darkTheme.addEventListener("change", draw);
}
