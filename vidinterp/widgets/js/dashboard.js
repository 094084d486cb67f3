// A dashboard: the whole run on the left, one video in the player on the right.
import { createSummary } from "./charts.js";
import { createControls } from "./controls.js";
import { fill, html } from "./dom.js";
import { attachEditor } from "./editor.js";
import { badge } from "./inspector.js";
import { createTable } from "./table.js";

function saveFile({ name }, [bytes]) {
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

/** Adds its own keys to `player.commands`. */
export function createDashboard(link, player) {
  const table = createTable(link);
  const { noun } = link.get("table");
  const caption = html("div.vi-caption");
  Object.assign(player.commands, {
    up: { label: `Previous ${noun}`, shown: "↑", keys: ["ArrowUp"], run: () => table.move(-1) },
    down: { label: `Next ${noun}`, shown: "↓", keys: ["ArrowDown"], run: () => table.move(1) },
  });
  if (link.get("lanes").some((lane) => lane.editable)) {
    const run = () => link.ask("toggle", { frame: player.playhead.frame });
    player.commands.label = { label: "Add or remove a label", shown: "L", keys: ["l"], run };
  }
  if (link.get("annotation")) attachEditor(link, player);
  link.watch("caption", ({ title, badges }) =>
    fill(caption, html("h2.vi-name", { title }, title), badges.map(badge)),
  );
  link.onMessage("file", saveFile);
  // Python works out slow extras on another thread, and some may be done before this page is up.
  const refresh = () => link.ask("refresh", {}, "refresh");
  link.onMessage("ready", refresh);
  if ([...link.get("lanes"), ...link.get("caption").badges].some((it) => it.pending)) refresh();

  return html(
    "div.vi-dashboard",
    {},
    html(
      "aside.vi-side",
      {},
      html("div.vi-overview", {}, createControls(link, "run"), createSummary(link)),
      html("div.vi-listing", {}, createControls(link, "table"), table.element),
    ),
    html(
      "main.vi-main",
      {},
      html("div.vi-caption-bar", {}, caption, createControls(link, "video")),
      player.element,
    ),
  );
}
