// The entry point, for anywidget and for saved pages alike.
import { createDashboard } from "./dashboard.js";
import { fill, html } from "./dom.js";
import { createHome } from "./home.js";
import { createKeySheet, listenToKeys } from "./keys.js";
import { Link } from "./link.js";
import { createPlayer } from "./player.js";
import { createSharingButtons, synchronizeAddress } from "./sharing.js";
import { createHeader, createMessages } from "./shell.js";

function createView(link, root, view, header, session) {
  if (view === "home") return createHome(link.get("page"));
  const player = createPlayer(link, root);
  const content = createDashboard(link, player);
  listenToKeys(root, player.commands);
  if (session) {
    synchronizeAddress(link, player.playhead, header);
    header.append(createSharingButtons(link, player.playhead, session));
    link.addEventListener("online", () => link.ask("refresh", {}, "refresh"));
  }
  return [content, createKeySheet(root, player.commands)];
}

export function render({ model, el, session }) {
  const closing = new AbortController();
  const link = new Link(model, closing.signal);
  const page = link.get("page");
  const root = html("div.vi-root", {
    "data-view": page.view,
    "data-standalone": page.standalone,
    "data-saved": page.saved,
  });
  const header = page.standalone && createHeader(page);
  fill(root, header, createMessages(link, root), createView(link, root, page.view, header, session));
  if (page.standalone) {
    // Outside the notebook's cells, whose margins and clipping would box the page in.
    document.body.append(root);
    document.title = [page.title, "vidinterp"].filter(Boolean).join(" · ");
    link.watch("page", ({ restoring = false }) => {
      root.inert = root.toggleAttribute("data-restoring", restoring);
      root.focus();
    });
  } else {
    el.append(root);
  }
  return () => {
    closing.abort();
    root.remove();
  };
}

export default { render };
