// The state of a served dashboard in its address, and the buttons Copy link and Save page.
import { fill, html } from "./dom.js";

/** @import { Link } from "./link.js" */
/** @import { Playhead } from "./playhead.js" */

/**
 * @typedef {object} Session
 * @property {string} kernelId
 * @property {string | null} modelId Null if the notebook failed.
 * @property {string} token
 * @property {boolean} isWritable Whether the server saves annotations.
 */

// Browsers reject more than about ten changes of the address in a second.
const ADDRESS_INTERVAL_MS = 150;
const LOOPBACK_HOST = /^(localhost|127\..*|\[::1\])$/;

/**
 * Return the page's address with the current state. The parameters of other dashboards are kept.
 * @param {Link} link
 * @param {Playhead} playhead
 * @returns {URL}
 */
function buildAddress(link, playhead) {
  const address = new URL(location.href);
  if (/** @type {{restoring?: boolean}} */ (link.get("page")).restoring) return address;
  /** @type {Record<string, string | null>} */
  const { video, ...settings } = link.get("address");
  const parameters = { from: null, video, frame: String(playhead.frame), ...settings };
  for (const [name, text] of Object.entries(parameters)) {
    if (text === null) address.searchParams.delete(name);
    else address.searchParams.set(name, text);
  }
  return address;
}

/**
 * Keep the state in the address bar, and in the header's links to the other dashboards.
 * @param {Link} link
 * @param {Playhead} playhead
 * @param {HTMLElement} header
 */
export function synchronizeAddress(link, playhead, header) {
  let timer = 0;
  const writeAddress = () => {
    clearTimeout(timer);
    timer = 0;
    const address = buildAddress(link, playhead);
    if (address.href !== location.href) history.replaceState(null, "", address);
    address.searchParams.set("from", /** @type {{view: string}} */ (link.get("page")).view);
    for (const tab of header.querySelectorAll("nav a")) {
      /** @type {HTMLAnchorElement} */ (tab).search = address.search;
    }
  };
  const scheduleWrite = () => {
    timer ||= setTimeout(writeAddress, ADDRESS_INTERVAL_MS);
  };
  link.watch("address", scheduleWrite);
  link.watch("page", scheduleWrite);
  playhead.addEventListener("move", scheduleWrite);
  header.addEventListener("click", writeAddress, { capture: true });
  addEventListener("beforeunload", writeAddress, { signal: link.signal });
}

/**
 * Copy `input`'s text. A page on plain HTTP has no Clipboard API, unless it is on loopback.
 * @param {HTMLInputElement} input
 * @returns {Promise<boolean>} Whether it was copied.
 */
async function copyInputText(input) {
  try {
    await navigator.clipboard.writeText(input.value);
    return true;
  } catch {
    input.select();
    return document.execCommand("copy");
  }
}

/**
 * @param {Link} link
 * @param {Playhead} playhead
 * @param {Session} session
 * @returns {HTMLElement[]}
 */
function createCopyButton(link, playhead, { token, isWritable }) {
  const popover = html("div.vi-share", { popover: "auto", role: "status" });
  const access = isWritable ? "see every served run and edit the labels" : "see every served run";
  const warning = `It carries access: anyone who has it can ${access}, until the server stops.`;
  const hint =
    LOOPBACK_HOST.test(location.hostname) &&
    "To open it on another machine, forward this port over SSH, or serve with --host.";
  const copyLink = async () => {
    const address = buildAddress(link, playhead);
    address.searchParams.set("token", token);
    const input = html("input", { readonly: true, value: address.href, "aria-label": "Link" });
    const heading = html("b");
    fill(popover, heading, input, html("p", {}, warning), hint && html("p.vi-muted", {}, hint));
    popover.togglePopover(true);
    // The token stays off the screen, unless the user has to copy it.
    input.hidden = await copyInputText(input);
    heading.textContent = input.hidden ? "Link copied" : "Copy this link";
    if (input.hidden) /** @type {HTMLElement} */ (popover.closest(".vi-root")).focus();
  };
  const title = "Copy a link to this view. It includes the access token.";
  return [html("button.vi-button", { title, onclick: copyLink }, "Copy link"), popover];
}

/**
 * @param {Link} link
 * @param {Playhead} playhead
 * @returns {HTMLElement}
 */
function createSaveButton(link, playhead) {
  const title = "Download this video and view as one HTML file that opens offline";
  const button = html("button.vi-button", { title }, "Save page");
  button.onclick = async () => {
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = "true";
    const { serial } = /** @type {{serial: number}} */ (link.get("cursor"));
    // The message bar shows an error.
    await link.request("save", { frame: playhead.frame, serial }).catch(() => {});
    button.ariaDisabled = "false";
  };
  return button;
}

/**
 * @param {Link} link
 * @param {Playhead} playhead
 * @param {Session} session
 * @returns {HTMLElement}
 */
export function createSharingButtons(link, playhead, session) {
  const buttons = [createCopyButton(link, playhead, session), createSaveButton(link, playhead)];
  return html("div.vi-sharing", {}, buttons);
}
