// Drawing. After any change, every view draws itself again from what is stored and what the server last said.

const painters = new Set();
let isDue = false;
export let frame = 0; // counts the redrawings

export function redraw() {
  if (isDue) return;
  isDue = true;
  queueMicrotask(() => {
    isDue = false;
    frame++;
    painters.forEach((paint) => paint());
  });
}

export function onRedraw(paint) {
  painters.add(paint);
  redraw();
}

/** An element with a `draw()`. A click on one of its buttons calls `actions[button.name](button.value, button)`. */
export class View extends HTMLElement {
  actions = {};
  #paint = () => this.draw();
  #isSetUp = false;

  setUp() {}

  connectedCallback() {
    if (!this.#isSetUp) {
      this.#isSetUp = true;
      this.addEventListener("click", ({ target }) => {
        const button = target.closest("button[name]:not([aria-disabled=true])");
        if (button) this.actions[button.name]?.(button.value, button);
      });
      this.setUp();
    }
    onRedraw(this.#paint);
  }

  disconnectedCallback() {
    painters.delete(this.#paint);
  }
}

class Markup extends String {}

/** For HTML that the server drew. */
export const trusted = (text) => new Markup(text);

/** A template whose values are escaped, unless they are templates themselves. False and null leave nothing. */
export function html(strings, ...values) {
  const piece = (value) => {
    if (Array.isArray(value)) return value.map(piece).join("");
    if (value instanceof Markup) return value;
    return value === false || value == null ? "" : String(value).replace(/[<>&"']/g, (sign) => `&#${sign.charCodeAt(0)};`);
  };
  return trusted(String.raw({ raw: strings }, ...values.map(piece)));
}

const drawn = new WeakMap();

/** Changes only the nodes that differ, so that the focus, a selection, an unfolded part and a playing video outlast it. */
export function show(element, markup) {
  if (drawn.get(element) === String(markup)) return;
  drawn.set(element, String(markup));
  patch(element, Object.assign(document.createElement("template"), { innerHTML: markup }).content);
}

function patch(parent, wanted) {
  const [olds, news] = [[...parent.childNodes], [...wanted.childNodes]];
  olds.slice(news.length).forEach((old) => old.remove());
  news.forEach((node, index) => {
    const old = olds[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (node.nodeType !== Node.ELEMENT_NODE) old.data === node.data || (old.data = node.data);
    else {
      for (const { name } of [...old.attributes]) node.hasAttribute(name) || name === "open" || old.removeAttribute(name);
      for (const { name, value } of node.attributes) old.getAttribute(name) === value || old.setAttribute(name, value);
      if (!(old instanceof View)) patch(old, node);
    }
  });
}

/** Assigning even an equal value would move the caret. */
export function fill(field, value) {
  if (field.value !== String(value)) field.value = value;
}

export const showTab = (id) => document.querySelector(`[role=tab][data-tab-id=${id}]`)?.click();

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(16);
