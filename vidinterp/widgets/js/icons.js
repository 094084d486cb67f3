// Line icons on a 16 by 16 grid, and the button that holds one.
import { html, svg } from "./dom.js";

const ICONS = {
  play: "M5 3v10l8-5z",
  pause: "M4.5 3.5h2v9h-2zM9.5 3.5h2v9h-2z",
  back: "M10 3.5 5.5 8l4.5 4.5",
  forward: "M6 3.5 10.5 8 6 12.5",
  previous: "M4 3.5v9M12 3.5 7.5 8l4.5 4.5",
  next: "M12 3.5v9M4 3.5 8.5 8 4 12.5",
  loop: "M2.5 8V7a2.5 2.5 0 0 1 2.5-2.5h8m-2-2 2 2-2 2M13.5 8v1a2.5 2.5 0 0 1-2.5 2.5H3m2 2-2-2 2-2",
  layers: "M8 2.5 14 6 8 9.5 2 6zM2 10l6 3.5 6-3.5",
  zoomIn: "M7 2.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9zM10.5 10.5 14 14M5 7h4M7 5v4",
  zoomOut: "M7 2.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9zM10.5 10.5 14 14M5 7h4",
  keys: "M1.5 4h13v8.5h-13zM4.5 7h.01M7 7h.01M9.5 7h.01M12 7h.01M5 10h6",
  download: "M8 2.5v8m-3-3 3 3 3-3M3 13.5h10",
  close: "M4 4l8 8M12 4l-8 8",
};

export function icon(name) {
  const attributes = {
    class: `vi-icon vi-icon-${name}`,
    viewBox: "0 0 16 16",
    "aria-hidden": "true",
  };
  return svg("svg", attributes, svg("path", { d: ICONS[name] }));
}

export function iconButton(name, label, onclick, key) {
  const title = key ? `${label} (${key})` : label;
  return html("button.vi-tool", { title, "aria-label": label, onclick }, icon(name));
}
