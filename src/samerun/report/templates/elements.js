// Building blocks. Text only ever enters the page as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fill(document.createElementNS(document.querySelector("svg").namespaceURI, tag), attributes, children);

function figure(value, digits = 2) {
  if (typeof value !== "number") return value ?? "";
  const size = Math.abs(value);
  const short = size && (size < 0.01 || size >= 1e6);
  if (short) return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  return String(Number(value.toPrecision(digits)));
}

const whole = (count) => count.toLocaleString("en");

function slashFocuses(search) {
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === search || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    search.focus();
  });
}
