// The workers, and their load over the last polls.

import { byId, count, element, plural, setText, span } from "./dom.js";

const ROLES = ["encoder", "prefill", "decode"];
const SAMPLES = 40;
const MOVES = 6;
const rows = new Map(); // by worker id

function newRow(worker) {
  const row = {
    samples: Array(SAMPLES).fill(0),
    role: span("stage"),
    state: span("warning"),
    load: span("load"),
    totals: span("muted"),
    spark: span("spark", ...Array.from({ length: SAMPLES }, () => span(""))),
  };
  row.spark.ariaHidden = "true";
  row.spark.title = `Work in hand, over the last ${SAMPLES} polls`;
  const where = `${worker.address} · ${worker.device}`;
  const name = span("", span("stage id", worker.id), " ", row.role, " ", row.state);
  row.node = element(
    "li",
    {},
    element("div", {}, name, span("muted", where)),
    element("div", {}, row.load, row.totals),
    row.spark,
  );
  return row;
}

/** One that drains accepts nothing, and is shown by what it holds. */
const rolesOf = ({ roles, accepting }) => (accepting.length ? accepting : roles);

function update(row, worker) {
  const { state, load, counters, moves } = worker;
  const roles = rolesOf(worker);
  const now = [];
  const totals = [];
  if (roles.includes("encoder") || load.queued_units) {
    now.push(`${plural(load.queued_units, "tile")} in hand`);
    totals.push(`${plural(counters.encoded_units ?? 0, "tile")} encoded`);
  }
  if (roles.some((role) => role !== "encoder") || load.running) {
    const usage = Math.ceil((100 * load.pinned_blocks) / load.total_blocks);
    now.push(`${count(load.running)} running`, `${count(load.waiting)} waiting`, `KV ${usage}%`);
    totals.push(`${plural(counters.computed_tokens ?? 0, "token")} computed`);
  }
  row.node.className = roles.at(-1);
  setText(row.role, moves ? worker.accepting.join("+") : "");
  setText(row.state, state === "ready" ? "" : state);
  setText(row.load, now.join(" · "));
  setText(row.totals, totals.join(" · "));
  row.samples = [...row.samples.slice(1), load.running + load.waiting + load.queued_units];
  const peak = Math.max(2, ...row.samples);
  row.samples.forEach((sample, index) => {
    row.spark.children[index].style.height = `${(100 * sample) / peak}%`;
  });
}

function showMoves(workers) {
  const lines = workers
    .flatMap(({ id, moves }) => (moves ?? []).map((move) => ({ id, ...move })))
    .toSorted((a, b) => b.time - a.time)
    .slice(0, MOVES)
    .map(({ id, from, to, reason, time }) => {
      const when = new Date(1000 * time).toLocaleTimeString();
      return `${when} · ${id} · ${from.join("+")} → ${to.join("+")}: ${reason}`;
    });
  const list = byId("moves");
  if (list.textContent !== lines.join("")) {
    list.replaceChildren(...lines.map((line) => element("li", {}, line)));
  }
}

export function showFleet({ workers, requests, redis }) {
  const rank = (worker) => ROLES.indexOf(rolesOf(worker)[0]);
  for (const id of rows.keys()) {
    if (!workers.some((worker) => worker.id === id)) rows.delete(id);
  }
  const nodes = workers
    .toSorted((a, b) => rank(a) - rank(b))
    .map((worker) => {
      if (!rows.has(worker.id)) rows.set(worker.id, newRow(worker));
      update(rows.get(worker.id), worker);
      return rows.get(worker.id).node;
    });
  const list = byId("workers");
  if (nodes.length !== list.children.length || nodes.some((node, n) => node !== list.children[n])) {
    list.replaceChildren(...nodes);
  }
  showMoves(workers);
  const facts = [plural(workers.length, "worker"), `${plural(requests, "request")} running`];
  if (redis !== "none") facts.push(`Redis ${redis}`);
  setText(byId("fleet-summary"), facts.join(" · "));
}

export function showNoFleet() {
  rows.clear();
  byId("workers").replaceChildren();
  showMoves([]);
  setText(byId("fleet-summary"), "");
}
