// The flame graph. It draws a few levels below the chosen node, and gathers what is too narrow into one more node.
const LEVELS = 8, LEAST_PIXELS = 4, LISTED = 8, ALWAYS_DRAWN = 20, LEVEL_HEIGHT = 30, LEAST_HEIGHT = 130;  // that leaves room for a label

function formatTime(ns) {
  const [unit, scale] = [["s", 1e9], ["ms", 1e6], ["µs", 1e3]].find(([, scale]) => ns >= scale) ?? ["ns", 1];
  return `${(ns / scale).toLocaleString("en", ns / scale >= 100 ? {maximumFractionDigits: 0} : {maximumSignificantDigits: 3})} ${unit}`;
}

// plotly.js reads some tags and entities in any text.
const asLabel = (text, room) => element("p", {textContent: text.length > room ? text.slice(0, room - 1) + "…" : text}).innerHTML;

// A module's name is its whole path, of which the node above has said most.
const ownLabel = ({label, parent}) => parent && label.startsWith(`${parent.name}.`) ? label.slice(parent.name.length + 1) : label;

function makeFlame(section, {tree, names, kinds}, drawPlot) {
  function read([name, kindNumber, time, runs, inside], parent) {
    const [kind, colour] = kinds[kindNumber];
    const node = {label: names[name][0], name: names[name].at(-1), kind, colour, time, runs, parent};
    node.inside = inside.map(child => read(child, node));
    return node;
  }

  function gathered(inside, parent) {
    const sum = key => inside.reduce((total, node) => total + node[key], 0);
    const label = `${inside.length.toLocaleString("en")} smaller`;
    return {label, name: label, kind: "gathered", colour: "#8b95a380", time: sum("time"), runs: sum("runs"), parent, inside};
  }

  const root = read(tree, null), plot = section.querySelector(".plot");
  const trail = element("nav", {ariaLabel: "Path"}), about = element("p", {className: "about"}), list = element("tbody");
  const share = node => `${(100 * node.time / root.time).toFixed(1)}%`;
  const runs = node => `${node.runs.toLocaleString("en")} kernel run${node.runs === 1 ? "" : "s"}`;
  const key = kinds.slice(1).map(([kind, colour]) => element("span", {className: "key"}, swatch(colour), kind));
  plot.before(trail);
  plot.after(element("p", {className: "quiet"}, ...key), about, element("table", {}, list));
  const visited = [[root]], ruler = element("canvas").getContext("2d");
  ruler.font = "12px system-ui, sans-serif";
  let path = visited[0], drawn = [];

  function split(node, kept) {
    return node.inside.length > kept + 1 ? [...node.inside.slice(0, kept), gathered(node.inside.slice(kept), node)] : node.inside;
  }

  // Each choice is an entry in the browser's history, so that Back goes up.
  function choose(way) {
    history.pushState(visited.push(way) - 1, "");
    show(way);
  }

  function show(way) {
    path = way;
    Plotly.Fx.loneUnhover(plot.querySelector(".hoverlayer"));
    const hadFocus = section.contains(document.activeElement);
    draw();
    if (hadFocus) trail.lastChild.focus();
  }

  function draw() {
    const top = path.at(-1), least = top.time * LEAST_PIXELS / plot.clientWidth, parents = [];
    let depth = 1;
    drawn = [];
    (function add(way, parent) {
      const node = way.at(-1), level = way.length - path.length, id = String(drawn.push(way) - 1);
      parents.push(parent);
      depth = Math.max(depth, level + 1);
      if (level === LEVELS || (level && node.kind === "gathered")) return;
      const wide = node.inside.filter(child => child.time >= least).length;
      for (const child of split(node, level ? wide : Math.max(wide, ALWAYS_DRAWN))) add([...way, child], id);
    })(path, "");

    const nodes = drawn.map(way => way.at(-1)), font = {color: "#fff", size: 12};
    function fittingLabel(node) {
      const text = node === top ? node.label : ownLabel(node), pixels = plot.clientWidth * node.time / top.time - 14;
      let room = Math.min(text.length, 300);
      while (room > 0 && ruler.measureText(room < text.length ? `${text.slice(0, room - 1)}…` : text).width > pixels) room--;
      return room < Math.min(4, text.length) ? " " : asLabel(text, room);
    }
    const height = Math.max(LEVEL_HEIGHT * depth + 8, LEAST_HEIGHT);
    plot.style.height = `${height}px`;
    drawPlot([{
      type: "icicle", branchvalues: "total", sort: false, tiling: {orientation: "v", pad: 1}, pathbar: {visible: false},
      ids: nodes.map((_, id) => String(id)), parents, values: nodes.map(node => node.time),
      labels: nodes.map(fittingLabel), textposition: "middle left", insidetextfont: font, outsidetextfont: font,
      marker: {colors: nodes.map(node => node.colour)}, leaf: {opacity: 1}, root: {color: top.colour}, hoverinfo: "text",
      hovertext: nodes.map(node => `<b>${asLabel(node.label, 60)}</b><br>${node.kind}<br>${formatTime(node.time)}, ${share(node)} of all<br>${runs(node)}`),
    }], {uniformtext: {minsize: 11, mode: "hide"}, margin: {l: 0, r: 0, t: 4, b: 4}, height});

    trail.replaceChildren(...path.map((node, at) => element("button", {textContent: ownLabel(node), onclick: () => choose(path.slice(0, at + 1))})));
    about.textContent = `${top.name}: ${formatTime(top.time)} in ${runs(top)}, ${share(top)} of all.`;
    list.replaceChildren(...split(top, LISTED).map(node => element(
      "tr", {title: node.name},
      element("td", {className: "name"}, element("button", {onclick: ({detail}) => detail > 1 || choose([...path, node])}, swatch(node.colour), node.label)),
      ...[formatTime(node.time), share(node)].map(textContent => element("td", {textContent})))));
  }

  draw();
  addEventListener("popstate", ({state}) => show(visited[state ?? 0] ?? visited[0]));
  plot.on("plotly_icicleclick", ({points: [point], event}) => {
    if (event.detail > 1) return false;  // the second click of a double one
    const way = drawn[Number(point.id)];
    setTimeout(choose, 0, way === path && path.length > 1 ? path.slice(0, -1) : way);
    return false;  // plotly.js would zoom into what it was given, which is not the whole tree
  });
  return draw;
}
