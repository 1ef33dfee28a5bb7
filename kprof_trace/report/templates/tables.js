// Tables that sort and search over all their rows, and make elements for a few.
const FIRST_ROWS = 12, MORE_ROWS = 200, LONG_TEXT = 24, UNKNOWN = "-";

// Tables drop "aten::" and prose adds quotes, so neither counts. A name that was cut with "…" matches by its pieces.
const searchable = text => text.toLowerCase().replaceAll("aten::", "").replaceAll('"', "");
const piecesOf = text => searchable(text).split("…").map(piece => piece.trim()).filter(Boolean);

function sortKeys({cells, keys}) {
  if (keys) return keys;
  const known = cells.map(cell => cell === UNKNOWN || cell === "" ? null : cell);
  const number = cell => parseFloat(cell.replaceAll(",", ""));
  return known.every(cell => cell === null || !isNaN(number(cell))) ? known.map(cell => cell && number(cell)) : known;
}

function makeTable({title, legend, columns, names, searched, highlighted}) {
  const order = names.map((_, row) => row), marked = new Set(highlighted), named = columns.findIndex(one => one.isText);
  const body = element("tbody"), more = element("button", {className: "more"});
  let shown = FIRST_ROWS, wanted = [], texts = null;

  function cell({title, cells, isText}, place, row) {
    const text = cells[row], kind = text.length > LONG_TEXT ? "long" : isText ? "text" : "";
    const made = element("td", {className: `${kind} ${place === named ? "first" : ""}`, textContent: text});
    if (place === named && names[row] && names[row] !== text.trim()) {
      const whole = element("details", {}, element("summary", {textContent: text}));
      whole.addEventListener("toggle", () => whole.append(element("code", {textContent: names[row]})), {once: true});
      made.replaceChildren(whole);
    }
    made.dataset.title = title;
    made.classList.toggle("empty", text === UNKNOWN || text === "");
    return made;
  }

  function draw() {
    if (wanted.length) texts ??= names.map((name, row) => searchable([name, searched[row], ...columns.map(one => one.cells[row])].join("\n")));
    const rows = order.filter(row => wanted.every(piece => texts[row].includes(piece)));
    body.replaceChildren(...rows.slice(0, isPrinting() ? rows.length : shown).map(row => element(
      "tr", {className: marked.has(row) ? "highlight" : ""}, ...columns.map((one, place) => cell(one, place, row)))));
    more.textContent = `Show more of ${rows.length.toLocaleString("en")} rows`;
    more.hidden = rows.length <= shown;
    section.hidden = !rows.length;
    // A table that is too wide gives each row a few lines, so that nothing is cut or scrolls away.
    table.classList.remove("cards");
    table.classList.toggle("cards", table.offsetWidth > section.clientWidth);
    return rows.length;
  }

  function sortBy(column, heading) {
    const down = heading.ariaSort !== "descending", keys = sortKeys(column);
    for (const other of headings) other.ariaSort = null;
    heading.ariaSort = down ? "descending" : "ascending";
    order.sort((a, b) => (keys[a] === null) - (keys[b] === null) || ((keys[a] > keys[b]) - (keys[a] < keys[b])) * (down ? -1 : 1));
    draw();
  }

  const headings = columns.map(column => {
    const heading = element("th", {className: column.isText ? "text" : ""});
    if (column.title) heading.append(element("button", {textContent: column.title, onclick: () => sortBy(column, heading)}));
    return heading;
  });
  more.onclick = () => { shown += MORE_ROWS; draw(); };
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...headings)), body);
  const section = element(
    "section", {ariaLabel: title}, element("h3", {textContent: title}), table, more,
    element("p", {className: "quiet", textContent: legend}));
  document.getElementById("tables").append(section);
  draw();
  redraws.push(draw);
  return text => { wanted = piecesOf(text); shown = FIRST_ROWS; return draw(); };
}

const searches = report.tables.map(makeTable);
document.querySelector("input").oninput = ({target}) => {
  const found = searches.reduce((rows, search) => rows + search(target.value), 0);
  document.getElementById("no-match").textContent = found ? "" : `No match for "${target.value.trim()}".`;
};
