// Tables, which the address may sort.
//
// column: {title, cell(row), look?, subtitle?, key?, value?(row), order?}
// A column with a `key` sorts by its `value`. Its `order` is that of a first click.

import { h } from "../dom.js";

const NATURAL = new Intl.Collator("en", { numeric: true });
const ARIA = { asc: "ascending", desc: "descending" };

/** Without a `route`, or until a column is chosen, the rows keep their order. */
export function table(columns, rows, route) {
  const shown = columns.filter(Boolean);
  const chosen = shown.find(({ key }) => key && key === route?.get("sort"));
  const order = route?.get("order") === "desc" ? "desc" : "asc";

  const header = (column) => {
    const { title, subtitle, look, key } = column;
    const label = [h("span", title), subtitle && [" ", h("small", subtitle)]];
    if (!key || !route) return h("th", { class: look }, label);
    const reversed = order === "asc" ? "desc" : "asc";
    const href = route.with({
      sort: key,
      order: column === chosen ? reversed : (column.order ?? "asc"),
    });
    const attributes = { class: look, "aria-sort": column === chosen && ARIA[order] };
    return h("th", attributes, h("a", { href }, label));
  };
  const line = (row) =>
    h(
      "tr",
      shown.map(({ cell, look }) => h("td", { class: look }, cell(row))),
    );
  const ordered = chosen ? sorted(rows, chosen.value, order) : rows;
  return h(
    "div.table",
    h("table", h("thead", h("tr", shown.map(header))), h("tbody", ordered.map(line))),
  );
}

/** Rows that have no value come last, in either order. */
function sorted(rows, valueOf, order) {
  const sign = order === "desc" ? -1 : 1;
  return rows.toSorted((first, second) => {
    const [a, b] = [valueOf(first), valueOf(second)];
    if (a == null || b == null) return (a == null) - (b == null);
    const areNumbers = typeof a === "number" && typeof b === "number";
    return sign * (areNumbers ? a - b : NATURAL.compare(a, b));
  });
}
