// Starts the page, polls the gateway, and asks for the API key when the gateway does.

import { get, hasKey, useKey } from "./api.js";
import { startChat } from "./chat.js";
import { byId, count, setText } from "./dom.js";
import { showFleet, showNoFleet } from "./fleet.js";
import { explain } from "./problems.js";
import { syncFiles } from "./storage.js";

const signIn = byId("sign-in");
let timer;
let latestPoll = 0;

function showHealth(className, { text, details = "" }) {
  Object.assign(byId("health"), { className, title: details });
  setText(byId("health"), text);
}

function askForKey() {
  showHealth("warning", { text: "Needs a key" });
  const note = hasKey()
    ? "The gateway refused that key. It takes the one given to --api-key."
    : "This gateway needs an API key, which is kept in this tab only.";
  setText(byId("key-note"), note);
  signIn.hidden = false;
  byId("key").focus();
}

async function poll() {
  clearTimeout(timer);
  const number = ++latestPoll;
  let waitMs = 1000;
  try {
    const [cluster, models, problem] = await Promise.all([
      get("cluster"),
      get("v1/models"),
      get("health").then(() => null, explain),
    ]);
    if (number !== latestPoll) return;
    const { id, max_model_len: longest } = models.data[0];
    setText(byId("model"), longest ? `${id} · ${count(longest)} tokens of context` : id);
    showFleet(cluster);
    showHealth(problem ? "warning" : "ready", problem ?? { text: "Ready" });
    if (signIn.contains(document.activeElement)) byId("message").focus();
    signIn.hidden = true;
    waitMs = Math.max(waitMs, 20 * cluster.workers.length); // a poll asks every worker
  } catch (error) {
    if (number !== latestPoll) return;
    showNoFleet();
    if (error.code === "invalid_api_key") return askForKey();
    showHealth("error", explain(error));
  }
  if (!document.hidden) timer = setTimeout(poll, waitMs);
}

signIn.onsubmit = (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  byId("key").value = "";
  poll();
};
document.addEventListener("visibilitychange", () => document.hidden || poll());

startChat();
syncFiles(); // only now are this tab's own files known
poll();
