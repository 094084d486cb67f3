// What surrounds every view: the header and the messages.
import { fill, html, svg } from "./dom.js";
import { iconButton } from "./icons.js";

const OFFLINE_TEXTS = {
  unreachable:
    "The connection to the server is lost. Changes made here are sent when it returns. " +
    "If vidinterp serve has stopped, start it again and open the link that it prints.",
  forbidden:
    "The server was restarted, so it has a new token. Open the link that vidinterp serve " +
    "printed, then reload this page to return to this view.",
  stopped: "This page's Python process has stopped. Reload the page to continue from this view.",
};

export function createHeader({ title, subtitle, links, home }) {
  const logo = svg(
    "svg",
    { viewBox: "0 0 20 20", class: "vi-logo", "aria-hidden": "true" },
    svg("rect", { width: 20, height: 20, rx: 5 }),
    svg("path", { d: "M5.5 5.5v9M9 6.5v7l6-3.5z" }),
  );
  const tabs = links.map(({ text, href, current }) =>
    html("a", { href, "aria-current": current && "page" }, text),
  );
  return html(
    "header.vi-header",
    {},
    html(
      home ? "a.vi-brand" : "span.vi-brand",
      { href: home, title: home && "All runs" },
      logo,
      "vidinterp",
    ),
    title && html("h1.vi-name", {}, title),
    html("span.vi-muted.vi-name", {}, subtitle),
    html("span.vi-spacer"),
    html("nav", {}, tabs),
  );
}

/** Python's errors, which Voila would show nowhere, and a note when Python stops answering. */
export function createMessages(link, root) {
  const element = html("div.vi-message", { role: "alert", hidden: true });
  const show = (text) => {
    fill(
      element,
      html("span", {}, text),
      iconButton("close", "Dismiss", () => show("")),
    ).hidden = !text;
  };
  const remedy = link.get("page").standalone ? "reload the page" : "rerun the cell";
  const silence = `Python is busy, and will get your changes afterwards. If it has stopped, ${remedy}.`;
  let offlineReason = null;
  link.addEventListener("offline", ({ detail }) => {
    if (detail !== offlineReason) show(OFFLINE_TEXTS[detail]);
    offlineReason = detail;
  });
  link.addEventListener("online", () => {
    offlineReason = null;
    show("");
  });
  link.watch("page", ({ warning }) => warning && show(warning));
  link.onMessage("error", ({ text }) => show(text));
  link.addEventListener("silent", () => show(OFFLINE_TEXTS[offlineReason] ?? silence));
  link.onMessage("done", () => element.textContent === silence && show(""));
  link.addEventListener("busy", () => (root.ariaBusy = true));
  link.addEventListener("idle", () => (root.ariaBusy = false));
  return element;
}
