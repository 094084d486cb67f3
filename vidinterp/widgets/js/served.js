// The entry point of a served page. apps/template/index.html.j2 provides its session.
import { KernelModel } from "./kernel.js";
import { render } from "./main.js";

/** @import { Session } from "./sharing.js" */

function openServedPage() {
  /** @type {Session} */
  const session = JSON.parse(document.querySelector("#vi-session")?.textContent ?? "");
  const status = /** @type {Element} */ (document.querySelector(".vi-loading"));
  const showFailure = () => {
    status.textContent = "The page did not open. Reload it, or see the output of vidinterp serve.";
  };
  addEventListener("pagehide", () => {
    const xsrfToken = document.cookie.match(/\b_xsrf=([^;]*)/)?.[1] ?? "";
    const body = new URLSearchParams({ _xsrf: xsrfToken });
    navigator.sendBeacon(`/voila/api/shutdown/${session.kernelId}`, body);
  });
  // A page from the back-forward cache has no kernel, but its state is in its address.
  addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
  if (!session.modelId) return showFailure();

  const model = new KernelModel(session.kernelId, session.modelId);
  addEventListener("pagehide", () => model.close());
  model.on("disconnect", showFailure);
  model.on("connect", () => {
    status.remove();
    render({ model, el: document.body, session });
  });
}

openServedPage();
