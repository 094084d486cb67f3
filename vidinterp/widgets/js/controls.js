// Sliders, menus and buttons that Python describes. The schema is in panels.py.
import { fill, html } from "./dom.js";
import { createKeyListener, preserveFocus } from "./focus.js";
import { icon } from "./icons.js";

const labelled = (spec, ...parts) =>
  html(
    `label.vi-control.vi-${spec.kind}`,
    { title: spec.help },
    spec.label && html("span.vi-label", {}, spec.label),
    parts,
  );

/** Each kind gives its element, and a function that brings it up to date. */
const CONTROLS = {
  slider(spec, send) {
    const input = html("input", { type: "range", min: 0, "aria-label": spec.label });
    const output = html("span.vi-value");
    let options;
    const show = () => {
      output.textContent = input.ariaValueText = options[input.value];
      input.style.setProperty("--filled", `${(100 * input.value) / (input.max || 1)}%`);
    };
    input.oninput = () => {
      show();
      send(options[input.value]);
    };
    return [
      labelled(spec, input, output),
      (now) => {
        options = now.options;
        Object.assign(input, {
          max: options.length - 1,
          value: options.indexOf(now.value),
          disabled: now.disabled,
        });
        show();
      },
    ];
  },
  segments(spec, send) {
    const buttons = spec.options.map((text) => html("button", { onclick: () => send(text) }, text));
    return [
      html("div.vi-segments", {}, buttons),
      ({ value, disabled }) => {
        for (const button of buttons)
          Object.assign(button, { ariaPressed: button.textContent === value, disabled });
      },
    ];
  },
  menu(spec, send) {
    const select = html("select", {
      "aria-label": spec.label || spec.help,
      onchange: () => send(select.value),
    });
    let listed;
    return [
      labelled(spec, select),
      ({ options, value, disabled }) => {
        if (listed !== options.join("\n"))
          fill(
            select,
            options.map((text) => html("option", { value: text }, text)),
          );
        listed = options.join("\n");
        Object.assign(select, { value, disabled });
      },
    ];
  },
  search(spec, send) {
    const attributes = { type: "search", placeholder: spec.help, "aria-label": spec.help };
    const input = html("input", { ...attributes, oninput: () => send(input.value) });
    return [labelled(spec, input), ({ value }) => (input.value = value)];
  },
  text(spec, send) {
    const input = html("input", { type: "text", "aria-label": spec.label || spec.help });
    let value;
    let isEdited = false;
    const revert = () => ([input.value, isEdited] = [value, false]);
    const submit = () => {
      if (isEdited) send(input.value.trim());
      isEdited = false;
    };
    input.oninput = () => (isEdited = true);
    input.onfocus = () => input.select();
    input.onblur = submit;
    input.onkeydown = createKeyListener({
      Enter: () => input.closest(".vi-root").focus({ preventScroll: true }),
      Escape: revert,
    });
    return [
      labelled(spec, input),
      (now) => {
        [value, input.disabled] = [now.value, now.disabled];
        if (!isEdited) revert();
      },
    ];
  },
  switch(spec, send) {
    const button = html("button.vi-chip", { title: spec.help }, spec.label);
    button.onclick = () => {
      button.ariaPressed = button.ariaPressed !== "true";
      send(button.ariaPressed === "true");
    };
    return [
      button,
      ({ value, disabled }) => Object.assign(button, { ariaPressed: value, disabled }),
    ];
  },
  button(spec, send) {
    const button = html("button.vi-button", { title: spec.help, onclick: () => send(null) });
    return [
      button,
      ({ label, disabled }) =>
        (fill(button, spec.icon && icon(spec.icon), label).disabled = disabled),
    ];
  },
};

/** The controls whose `place` is this one. */
export function createControls(link, place) {
  const element = html(`div.vi-controls.vi-${place}-controls`);
  let built = new Map();

  function update() {
    // While the viewer's changes are on their way, Python's values are behind the controls.
    if (link.editing) return;
    const specs = link.get("controls").filter((spec) => spec.place === place);
    if (specs.map((spec) => spec.id).join() !== [...built.keys()].join()) {
      built = new Map(
        specs.map((spec) => {
          const send = (value) => link.ask("control", { id: spec.id, value }, spec.id);
          return [spec.id, built.get(spec.id) ?? CONTROLS[spec.kind](spec, send)];
        }),
      );
      const controls = [...built.values()].map(([control]) => control);
      preserveFocus(element, () => fill(element, controls));
    }
    for (const spec of specs) built.get(spec.id)[1](spec);
    element.hidden = !specs.length;
  }

  link.watch("controls", update);
  link.addEventListener("settled", update);
  return element;
}
