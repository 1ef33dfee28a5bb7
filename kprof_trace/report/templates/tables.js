// Tables that sort and search over all their rows, and make elements for a few.
const FIRST_ROWS = 12, MORE_ROWS = 200, LONG_TEXT = 40;

function makeTable({title, legend, columns, names, highlighted}) {
  const order = names.map((_, row) => row), marked = new Set(highlighted);
  const body = element("tbody"), more = element("button");
  let shown = FIRST_ROWS, wanted = "", texts = null;

  function cell({cells, isText}, row) {
    const className = cells[row].length > LONG_TEXT ? "long" : isText ? "text" : "";
    return element("td", {className, textContent: cells[row]});
  }

  function draw() {
    if (wanted) texts ??= names.map((name, row) => [name, ...columns.map(one => one.cells[row])].join("\n").toLowerCase());
    const rows = wanted ? order.filter(row => texts[row].includes(wanted)) : order;
    body.replaceChildren(...rows.slice(0, shown).map(row => element(
      "tr", {title: names[row], className: marked.has(row) ? "highlight" : ""}, ...columns.map(one => cell(one, row)))));
    more.textContent = `Show more of ${rows.length.toLocaleString("en")} rows`;
    more.hidden = rows.length <= shown;
    section.hidden = !rows.length;
  }

  function sortBy({cells, keys}, heading) {
    const down = heading.ariaSort !== "descending", key = row => keys ? keys[row] ?? -Infinity : cells[row];
    for (const other of headings) other.ariaSort = null;
    heading.ariaSort = down ? "descending" : "ascending";
    order.sort((a, b) => ((key(a) > key(b)) - (key(a) < key(b))) * (down ? -1 : 1));
    draw();
  }

  const headings = columns.map(column => element("th", {
    textContent: column.title,
    className: column.isText ? "text" : "",
    tabIndex: 0,
    onclick: event => sortBy(column, event.currentTarget),
    onkeydown: event => event.key === "Enter" && sortBy(column, event.currentTarget),
  }));
  more.onclick = () => { shown += MORE_ROWS; draw(); };
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...headings)), body);
  const section = element(
    "section", {ariaLabel: title}, element("h3", {textContent: title}), element("div", {className: "scroll"}, table),
    more, element("p", {className: "quiet", textContent: legend}));
  document.getElementById("tables").append(section);
  draw();
  return text => { wanted = text.toLowerCase(); shown = FIRST_ROWS; draw(); };
}

const searches = report.tables.map(makeTable);
document.querySelector("input").oninput = event => searches.forEach(search => search(event.target.value));
