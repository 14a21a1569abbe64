// The module tree of one step. Only what is open is in the document, so a huge step stays quick.
const SEVERITY = ["identical", "close", "unchecked", "extra", "missing", "different"];
const AT_A_TIME = 200;
// Any deeper, and the indent would push the names out of sight.
const MOST_INDENTS = 10;
const mark = (status, title) => html("span", { class: `status ${status}`, role: "img", "aria-label": title, title });

// Buffers are recorded before the model runs, which would put their modules first.
function withTheirModules(rows) {
  const site = (row) => `${row.model}\n${row.module}`;
  const called = new Map(rows.filter((row) => row.kind === "input").reverse().map((row) => [site(row), row.at]));
  const order = (row) => Math.max(row.at, (row.kind === "parameter" && called.get(site(row)) + 0.5) || 0);
  return [...rows].sort((one, other) => order(one) - order(other));
}

class Tree {
  constructor(element, choose) {
    Object.assign(this, { element, choose, open: new Set(), chosen: null, lead: null });
    element.addEventListener("click", (event) => {
      const item = event.target.closest("[role=treeitem]");
      if (item) this.activate(item.node);
    });
    element.addEventListener("keydown", (event) => this.press(event));
  }

  // `matches` maps each row to how well it matches. With `unfolded`, everything starts open.
  load(matches, unfolded) {
    const branch = (key, name, parent) => ({ key, name, parent, children: [], named: new Map(), shown: AT_A_TIME });
    this.root = branch("", "", null);
    this.leaves = new Map();
    this.closed = unfolded ? new Set() : null;
    const rows = withTheirModules([...matches.keys()]).sort((one, other) => matches.get(one) - matches.get(other));
    for (const row of rows) {
      const outside = row.model === undefined;
      const parts = outside ? [row.kind === "value" ? "logged values" : "outside the models"] : [row.model, ...(row.module ? row.module.split(".") : [])];
      let node = this.root;
      for (const part of parts) {
        const key = `${node.key}\n${outside}${part}`;
        if (!node.named.has(key)) node.children.push(node.named.set(key, branch(key, part, node)).get(key));
        node = node.named.get(key);
      }
      node.type ??= row.type;
      const own = row.module && row.name.startsWith(`${row.module}.`) ? row.name.slice(row.module.length + 1) : row.name;
      const leaf = { row, name: label(row, own), parent: node, status: row.status };
      node.children.push(leaf);
      this.leaves.set(row, leaf);
      for (; node; node = node.parent) {
        for (const part of ["status", isBackward(row) ? "backward" : "forward"]) {
          if (SEVERITY.indexOf(row.status) > SEVERITY.indexOf(node[part])) node[part] = row.status;
        }
      }
    }
    this.draw();
  }

  isOpen(node) {
    return this.closed ? !this.closed.has(node.key) : this.open.has(node.key);
  }

  setOpen(node, open) {
    const [set, member] = this.closed ? [this.closed, !open] : [this.open, open];
    member ? set.add(node.key) : set.delete(node.key);
  }

  reveal(row) {
    this.chosen = row;
    const leaf = this.leaves.get(row);
    for (let node = leaf; node?.parent; node = node.parent) {
      this.setOpen(node.parent, true);
      node.pinned = true;
    }
    this.draw(leaf);
    const item = this.items.find((other) => other.node === leaf);
    if (item) this.element.scrollTop = item.offsetTop - this.element.clientHeight / 2;
  }

  draw(current) {
    const focused = this.element.contains(document.activeElement);
    const blamed = this.leaves.get(this.lead);
    this.items = [];
    const add = (parent, depth) => {
      let hidden = 0;
      parent.children.forEach((node, number) => {
        const crowded = this.closed && this.items.length > 10 * AT_A_TIME && parent.shown === AT_A_TIME;
        if ((number >= parent.shown || crowded) && !node.pinned) return hidden++;
        this.items.push(this.item(node, depth, blamed));
        if (node.children && this.isOpen(node)) add(node, depth + 1);
      });
      if (hidden) this.items.push(this.item({ more: parent, parent, name: `Show more (${whole(hidden)})` }, depth));
    };
    add(this.root, 0);
    this.element.replaceChildren(...this.items);
    const item = this.items.find((other) => other.node === current) ?? this.items[0];
    item?.setAttribute("tabindex", 0);
    if (focused) item?.focus({ preventScroll: true });
  }

  item(node, depth, blamed) {
    const item = html(
      "div",
      { role: "treeitem", tabindex: -1, "aria-level": depth + 1, class: node.status ?? "", style: `padding-left: ${8 + 14 * Math.min(depth, MOST_INDENTS)}px` },
      node.row && mark(node.status, node.status),
      // Gradients carry a fault back through every earlier module, so each pass has its own mark.
      ["forward", "backward"].map((pass) => node[pass] && mark(node[pass], `${pass} pass: ${node[pass]}`)),
      html("span", { class: "mono", title: node.row ? label(node.row) : node.name }, node.name),
      node.type && html("span", { class: "muted" }, node.type),
      node === blamed && html("span", { class: "tag" }, "starts here"),
      node.row?.y !== undefined && html("span", { class: "error" }, typeof node.row.y === "number" ? figure(node.row.y) : node.status),
    );
    if (node.children) item.setAttribute("aria-expanded", this.isOpen(node));
    if (node.row) item.setAttribute("aria-selected", node.row === this.chosen);
    item.node = node;
    return item;
  }

  activate(node) {
    const number = this.items.findIndex((item) => item.node === node);
    if (node.more) node.more.shown += 5 * AT_A_TIME;
    if (node.children) this.setOpen(node, !this.isOpen(node));
    const row = representative([node, ...(node.children ?? [])].flatMap((one) => one.row ?? []));
    if (row) this.choose(row);
    this.draw(node.more ? this.items[number - 1]?.node : node);
  }

  press(event) {
    const number = this.items.indexOf(event.target);
    const node = event.target.node;
    if (number < 0 || event.altKey || event.ctrlKey || event.metaKey) return;
    const open = node.children && this.isOpen(node);
    let next = { ArrowDown: number + 1, ArrowUp: number - 1, Home: 0, End: this.items.length - 1 }[event.key];
    if (event.key === "ArrowRight" && open) next = number + 1;
    else if (event.key === "ArrowLeft" && !open) next = this.items.findIndex((item) => item.node === node.parent);
    else if (["Enter", " ", "ArrowLeft"].includes(event.key) || (event.key === "ArrowRight" && node.children)) this.activate(node);
    else if (next === undefined) return;
    event.preventDefault();
    if (this.items[next]) {
      event.target.setAttribute("tabindex", -1);
      this.items[next].setAttribute("tabindex", 0);
      this.items[next].focus();
    }
  }
}
