// One request's way through the workers.

import { byId, count, duration, element, plural, span } from "./dom.js";

const STAGES = ["encode", "prefill", "transfer", "decode"];
const MOST_TRACKS = 24;

export function showNoTimeline() {
  const hint = "Each answer brings its timeline: what was encoded or reused, where, and when.";
  byId("timeline").replaceChildren(element("p", { className: "muted" }, hint));
}

export function showTimeline(result) {
  const { timeline, seconds, recoveries } = result.stats;
  const waits = Object.entries(seconds).filter(([, s]) => s > 0);
  const unbroken = (text) => text.replaceAll(" ", "\u00a0");
  const waited = waits.map(([stage, s]) => unbroken(`${stage} ${duration(s)}`)).join(" · ");
  const recovered = `Resumed ${plural(recoveries, "time")}, after a lost worker, role, pull or place.`;
  byId("timeline").replaceChildren(
    figures(result),
    chart(timeline),
    element("p", { className: "muted" }, `Bars include waiting. Each stage added: ${waited}`),
    recoveries ? element("p", { className: "warning" }, recovered) : "",
    element("p", { className: "muted id" }, result.id),
  );
}

function figures({ usage, stats, firstTokenS, lastTokenS }) {
  const rate = (usage.completion_tokens - 1) / (lastTokenS - firstTokenS);
  const cached = usage.prompt_tokens_details.cached_tokens;
  const items = {
    "First token": duration(firstTokenS),
    "Tokens/s": Number.isFinite(rate) ? rate.toFixed(1) : "–",
    "Prompt cached": `${count(cached)} of ${count(usage.prompt_tokens)}`,
    "Tiles encoded": count(stats.units_encoded),
    "Tiles reused": count(stats.units_reused),
  };
  const figure = ([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return element("dl", {}, ...Object.entries(items).map(figure));
}

function chart(events) {
  const totalS = Math.max(1e-3, ...events.map((event) => event.end_s));
  const lanes = STAGES.flatMap((stage) => {
    const own = events.filter((event) => event.stage === stage);
    const workers = [...new Set(own.map((event) => event.worker))];
    return workers.map((worker) => lane(own.filter((event) => event.worker === worker), totalS));
  });
  return element("div", { className: "chart" }, ...lanes, axis(totalS));
}

const percent = (part, whole) => `${(100 * part) / whole}%`;

/** One worker's part in one stage. Each event gets a track of its own while there is room. */
function lane(events, totalS) {
  const { stage, worker } = events[0];
  const tracks = Math.min(events.length, MOST_TRACKS);
  const bars = events.map((event, index) => {
    const bar = span(event.note === "reused" ? "bar reused" : "bar");
    const when = `${duration(event.start_s)} to ${duration(event.end_s)}`;
    bar.title = [stage, event.note, when].filter(Boolean).join(", ");
    bar.style.left = `min(${percent(event.start_s, totalS)}, 100% - 3px)`;
    bar.style.width = percent(event.end_s - event.start_s, totalS);
    bar.style.top = percent(Math.floor((index * tracks) / events.length), tracks);
    bar.style.height = `calc(${percent(1, tracks)} - 1px)`;
    return bar;
  });
  const area = element("div", { className: "tracks" }, ...bars);
  area.style.height = `${Math.max(16, 5 * tracks)}px`;

  const startS = Math.min(...events.map((event) => event.start_s));
  const endS = Math.max(...events.map((event) => event.end_s));
  const name = element("div", {}, span("stage", stage), span("muted id", worker));
  const total = element("div", { className: "total" }, span("", duration(endS - startS)));
  if (stage === "encode") {
    for (const note of ["encoded", "reused"]) {
      const units = events.filter((event) => event.note === note).length;
      if (units) total.append(span("muted", `${units} ${note}`));
    }
  }
  return element("div", { className: `lane ${stage}` }, name, area, total);
}

function axis(totalS) {
  const power = 10 ** Math.floor(Math.log10(totalS / 4));
  const stepS = [1, 2, 5, 10].map((n) => n * power).find((step) => totalS / step <= 4.5);
  const ticks = Array.from({ length: Math.floor(totalS / stepS) + 1 }, (_, index) => {
    const tick = span("muted", index ? duration(index * stepS) : "0");
    tick.style.left = percent(index * stepS, totalS);
    return tick;
  });
  return element("div", { className: "axis", ariaHidden: "true" }, ...ticks);
}
