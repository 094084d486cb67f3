// Stands in for Python in a saved page, answering from what saved.py put in the file.
import { render } from "./main.js";

const bytesOf = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));

function openSaved() {
  const stored = Map.groupBy(
    document.querySelectorAll("[data-holds]"),
    (element) => element.dataset.holds,
  );
  const read = (name, index = 0) => JSON.parse(stored.get(name)[index].textContent);
  const initial = read("state");
  const state = { ...read("scene", initial.table.chosen), ...initial };
  const listeners = new Map();
  const emit = (event, ...args) => listeners.get(event)?.forEach((handle) => handle(...args));
  const actions = {
    want({ kind, key, frames }, viewer) {
      const buffers = frames.flatMap((frame) => read(`${key} ${frame}`).map(bytesOf));
      emit("msg:custom", { type: kind, viewer, key, frames }, buffers);
    },
    choose({ index }) {
      const changes = { ...read("scene", index), table: { ...state.table, chosen: index } };
      Object.assign(state, changes);
      for (const name of Object.keys(changes)) emit(`change:${name}`);
    },
  };
  const model = {
    get: (name) => state[name],
    on: (event, handle) => listeners.set(event, [...(listeners.get(event) ?? []), handle]),
    send: ({ action, args, id, viewer }) =>
      setTimeout(() => {
        actions[action]?.(args, viewer);
        if (id !== null) emit("msg:custom", { type: "done", viewer, id });
      }),
  };
  render({ model, el: document.body });
}

openSaved();
