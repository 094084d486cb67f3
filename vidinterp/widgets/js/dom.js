// Building elements. Strings always become text nodes, so a user's text is never read as markup.

function dress(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value || null);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  return fill(element, ...children);
}

/** Replace an element's children. Arrays are flattened, and empty values left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(3).filter((child) => child || child === 0));
  return element;
}

/** html("div.vi-a.vi-b", {title: "..."}, ...children) */
export function html(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return dress(element, attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return dress(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Writing the same text again would still cost a layout, on every step. */
export function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

/** The style that sets --c to one of the theme's named colours. */
export const tint = (color) => `--c:var(--vi-${color})`;

export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

export const percent = (fraction) => `${100 * fraction}%`;

export const thousands = (number) => number.toLocaleString("en-US");

/** Call `draw` when the element first gets a size, and whenever that changes. */
export function onResize(element, signal, draw) {
  const observer = new ResizeObserver(() => element.clientWidth && draw());
  observer.observe(element);
  signal.addEventListener("abort", () => observer.disconnect());
}
