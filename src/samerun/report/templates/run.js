// Searching the objects, and the rows of the environment. A name that matches exactly comes first.
// Following a link ends the search, which may be hiding its target.
const search = byId("search");
const searchable = (selector, title) => [...document.querySelectorAll(selector)].map((node) => ({ node, name: node.querySelector(title).textContent.toLowerCase(), text: node.textContent.toLowerCase() }));
const objects = searchable("#objects article", "h4");
const settings = searchable("#environment tr", "th");

function filter() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const isExact = ({ name }) => words.length > 0 && `.${name}`.endsWith(`.${words.join(" ")}`);
  const shown = (items) => items.filter(({ node }) => !node.hidden).length;
  for (const item of [...objects, ...settings]) item.node.hidden = !words.every((word) => item.text.includes(word));
  for (const item of objects) item.node.classList.toggle("exact", isExact(item));
  for (const { node } of [...settings].sort((one, other) => isExact(other) - isExact(one))) node.parentNode.append(node);
  for (const group of document.querySelectorAll("#objects, #objects section")) group.hidden = !group.querySelector("article:not([hidden])");
  byId("environment")?.toggleAttribute("hidden", !shown(settings));
  document.body.classList.toggle("searching", words.length > 0);
  const found = [`${whole(shown(objects))} of ${whole(objects.length)} objects`, settings.length && `${whole(shown(settings))} of ${whole(settings.length)} rows of the environment`];
  byId("matches").textContent = words.length ? found.filter(Boolean).join(", ") : "";
}

search.addEventListener("input", () => (filter(), scrollTo(0, 0)));
document.addEventListener("click", (event) => {
  if (!event.target.closest("a") || !search.value) return;
  search.value = "";
  filter();
});
slashFocuses(search);
