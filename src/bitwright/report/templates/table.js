"use strict";
const table = document.getElementById("table");
const filter = document.getElementById("filter");
const recipe = document.getElementById("recipe");
const rows = Array.from(table.tBodies[0].rows);
const headers = Array.from(table.tHead.rows[0].cells);
const collator = new Intl.Collator("en", { numeric: true });

function order(a, b) {
  const difference = "value" in a.dataset ? a.dataset.value - b.dataset.value : 0;
  return difference || collator.compare(a.textContent, b.textContent);
}

function sortBy(header) {
  const now = header.getAttribute("aria-sort");
  const descending = now ? now === "ascending" : "largestFirst" in header.dataset;
  for (const other of headers) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const column = header.cellIndex;
  const sign = descending ? -1 : 1;
  table.tBodies[0].append(...rows.slice().sort((a, b) => sign * order(a.cells[column], b.cells[column])));
}

function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const text = row.textContent.toLowerCase();
    const otherRecipe = recipe.value !== "" && row.dataset.recipe !== recipe.value;
    row.hidden = otherRecipe || !words.every((word) => text.includes(word));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("count").textContent = `${shown} of ${rows.length} layers`;
}

for (const header of headers) header.addEventListener("click", () => sortBy(header));
filter.addEventListener("input", applyFilter);
recipe.addEventListener("change", applyFilter);
// A link cannot lead to a row that the filter hides.
document.addEventListener("click", (event) => {
  if (event.target.closest('a[href^="#layer-"]')) {
    filter.value = recipe.value = "";
    applyFilter();
  }
});
document.querySelector(".tools").hidden = false;
applyFilter();
