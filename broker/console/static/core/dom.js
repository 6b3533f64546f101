// Builds elements, and updates them in place. A string only ever becomes a text node.

const EVENTS = ["click", "input", "change", "submit", "keydown", "pointermove", "pointerleave"].map(
  (name) => `on${name}`,
);

export function h(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (EVENTS.includes(name)) element[name] = value;
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...toNodes(children));
  return element;
}

const isPresent = (value) => value !== false && value !== null && value !== undefined;

function toNodes(children) {
  const present = children.flat(Infinity).filter(isPresent);
  return present.map((child) => (child instanceof Node ? child : new Text(child)));
}

/**
 * Makes `parent` hold `children`, touching only what differs, so that focus, selection, scrolling
 * and typed text survive a refresh. An element with a data-key is matched by that key.
 */
export function patch(parent, ...children) {
  const wanted = toNodes(children);
  const wantedKeys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const old of [...parent.children].filter((child) => keyOf(child) !== undefined)) {
    if (wantedKeys.has(keyOf(old))) keyed.set(keyOf(old), old);
    else old.remove(); // Now, so that those after it need not move, which would blur them.
  }
  wanted.forEach((fresh, index) => {
    const here = parent.childNodes[index] ?? null;
    const old = keyOf(fresh) === undefined ? here : keyed.get(keyOf(fresh));
    keyed.delete(keyOf(fresh)); // Keys may repeat.
    const isReusable = old?.nodeName === fresh.nodeName && keyOf(old) === keyOf(fresh);
    const node = isReusable ? update(old, fresh) : fresh;
    if (node !== here) parent.insertBefore(node, here);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const keyOf = (node) => node.dataset?.key;

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    const isUsersChoice = name === "open";
    if (!fresh.hasAttribute(name) && !isUsersChoice) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of EVENTS) old[name] = fresh[name];
  patch(old, ...fresh.childNodes);
  return old;
}
