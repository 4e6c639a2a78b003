// Starts the page, polls the gateway, and asks for the API key when the gateway does.

import { get, hasKey, useKey } from "./api.js";
import { startChat } from "./chat.js";
import { byId, count, setText } from "./dom.js";
import { showFleet, showNoFleet } from "./fleet.js";

const signIn = byId("sign-in");
let timer;
let latestPoll = 0;

function showHealth(className, text) {
  byId("health").className = className;
  setText(byId("health"), text);
}

function askForKey() {
  showHealth("warning", "Needs a key");
  setText(byId("key-note"), hasKey() ? "That key is wrong." : "It is kept in this tab only.");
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
      get("health").then(() => null, (error) => error.message),
    ]);
    if (number !== latestPoll) return;
    const { id, max_model_len: longest } = models.data[0];
    setText(byId("model"), longest ? `${id} · ${count(longest)} tokens of context` : id);
    showFleet(cluster);
    showHealth(problem ? "warning" : "ready", problem ?? "Ready");
    if (signIn.contains(document.activeElement)) byId("message").focus();
    signIn.hidden = true;
    waitMs = Math.max(waitMs, 20 * cluster.workers.length); // a poll asks every worker
  } catch (error) {
    if (number !== latestPoll) return;
    showNoFleet();
    if (error.status === 401) return askForKey();
    showHealth("error", error.message);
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
poll();
