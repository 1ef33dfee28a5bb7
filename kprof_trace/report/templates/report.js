const sortKey = cell => "value" in cell.dataset ? Number(cell.dataset.value) : cell.textContent;
for (const heading of document.querySelectorAll("th")) heading.addEventListener("click", () => {
  const down = heading.ariaSort !== "descending", body = heading.closest("table").tBodies[0];
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = down ? "descending" : "ascending";
  const keyed = [...body.rows].map(row => [sortKey(row.cells[heading.cellIndex]), row]);
  keyed.sort(([a], [b]) => ((a > b) - (a < b)) * (down ? -1 : 1));
  for (const [, row] of keyed) body.append(row);
});
document.querySelector("input").addEventListener("input", event => {
  const wanted = event.target.value.toLowerCase();
  for (const row of document.querySelectorAll("tbody tr"))
    row.hidden = !(row.textContent + row.title).toLowerCase().includes(wanted);
});
