// Making elements, and bringing the page in line with them. A string only ever becomes text.

const SVG = "http://www.w3.org/2000/svg";

/** `h("a.button", {href}, "Open")`. The attributes are optional, and children may nest or be absent. */
export const h = (selector, ...rest) => build((tag) => document.createElement(tag), selector, rest);

export const svg = (selector, ...rest) =>
  build((tag) => document.createElementNS(SVG, tag), selector, rest);

function build(create, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  element.append(...nodes(rest));
  return element;
}

const isPresent = (value) => value != null && value !== false;

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => isPresent(child) && child !== "")
    .map((child) => (child instanceof Node ? child : new Text(child)));

/** Give `parent` these children, keeping the nodes it has: so focus, scroll and selection last. */
export function render(parent, ...children) {
  const wanted = nodes(children);
  const present = [...parent.childNodes];
  wanted.forEach((node, i) => (present[i] ? morph(present[i], node) : parent.append(node)));
  for (const surplus of present.slice(wanted.length)) surplus.remove();
}

function morph(old, next) {
  if (old.nodeName !== next.nodeName) return old.replaceWith(next);
  if (old instanceof Text) {
    if (!next.data.startsWith(old.data)) old.data = next.data;
    else if (next.length > old.length) old.appendData(next.data.slice(old.length));
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!next.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (old.type === "checkbox") old.checked = next.checked;
  if (old.type === "search" && old.value !== next.value) old.value = next.value;
  if (old.show)
    old.show(next.spec); // a figure draws its own inside
  else render(old, ...next.childNodes);
}
