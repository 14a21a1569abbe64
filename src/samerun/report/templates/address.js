// Finding an entry: by a search, or by the page's address, as in #step=3&module=blocks.0.attn.

// The entry that stands for several: the culprit, or else the first with the worst status.
function representative(rows) {
  const worst = rows.reduce((most, row) => Math.max(most, SEVERITY.indexOf(row.status)), 0);
  const alike = rows.filter((row) => SEVERITY.indexOf(row.status) === worst);
  return alike.find((row) => row === leadRow) ?? alike.find((row) => row.kind === "output") ?? alike[0];
}

// How well a row matches, from 0 for its whole name or module to 4 for part of a word. Or -1.
function matcher(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const phrase = words.join(" ");
  const alone = words.map((word) => new RegExp(`(?<![a-z0-9])${word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")}(?![a-z0-9])`));
  return (row) => {
    if (!phrase) return 0;
    const [name, module] = [label(row), row.module ?? ""].map((text) => text.toLowerCase());
    const text = `${name} ${row.model ?? ""}.${row.name} ${row.alias ?? ""} ${row.type ?? ""} ${row.status}`.toLowerCase();
    if (!words.every((word) => text.includes(word))) return -1;
    const model = row.model?.toLowerCase();
    if (phrase === name || phrase === `${model}.${name}`) return 0;
    if (phrase === module || phrase === `${model}.${module}`) return 1;
    if (module.endsWith(`.${phrase}`)) return 2;
    return alone.every((word) => word.test(text)) ? 3 : 4;
  };
}

// A field that the address leaves out matches anything.
function addressedRow(view, fields) {
  const has = (name, value) => !fields.has(name) || fields.get(name) === String(value);
  const rows = view.rows.filter((row) => has("model", row.model ?? "") && has("entry", row.name) && has("kind", row.kind) && has("call", row.call ?? 0) && has("at", row.at));
  const own = rows.filter((row) => has("module", row.module ?? ""));
  return representative(own.length ? own : rows.filter((row) => row.module?.startsWith(`${fields.get("module")}.`)));
}

// As few fields as lead back to the row.
function addressOf(view, row) {
  const fields = new URLSearchParams({ step: view.step });
  if (view.rank) fields.set("rank", view.rank);
  if (row.module) fields.set("module", row.module);
  fields.set("entry", row.name);
  const named = view.rows.filter((other) => other.name === row.name);
  for (const [name, none] of [["model", ""], ["kind"], ["call", 0]]) {
    if (named.some((other) => other[name] !== row[name])) fields.set(name, row[name] ?? none);
  }
  if (addressedRow(view, fields) !== row) fields.set("at", row.at);
  return `#${fields}`;
}

// The nearest step that the page holds, on the same rank if it has that.
const viewNear = (step, rank) => nearest(data.views, (one) => Math.abs(one.step - step) + (one.rank !== rank) / 4);
