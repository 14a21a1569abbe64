// Searching the objects. Following a link ends the search, which may be hiding its target.
const search = document.getElementById("search");
const articles = [...document.querySelectorAll("#objects article")].map((node) => [node, node.textContent.toLowerCase()]);

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const [node, text] of articles) node.hidden = !words.every((word) => text.includes(word));
  for (const group of document.querySelectorAll("#objects section")) group.hidden = !group.querySelector("article:not([hidden])");
  document.getElementById("matches").textContent = `${articles.filter(([node]) => !node.hidden).length} of ${articles.length}`;
}

search.addEventListener("input", filter);
document.addEventListener("click", (event) => {
  if (!event.target.closest("a") || !search.value) return;
  search.value = "";
  filter();
});
