// Dead letters: each payload beside its reason, with replay and purge.

import { call, poll } from "./api.js";
import { h, show } from "./dom.js";
import {
  button,
  confirmed,
  counted,
  empty,
  field,
  input,
  number,
  outcome,
  payload,
  tag,
  theirs,
  time,
} from "./parts.js";

export function letters(signal) {
  const restart = () => ((pages.length = 0), refresh());
  const topic = input({ type: "search", placeholder: "sensors/#", oninput: restart });
  const reason = input({ type: "search", placeholder: "max=125", oninput: restart });
  const [bulk, list, result] = [h("div.row"), h("div.stack.letters", { tabindex: -1 }), outcome()];
  const pages = []; // where each of the older pages starts
  const selection = () => ({ topic: topic.value || "#", reason: reason.value });

  const refresh = poll(signal, {
    name: "letters",
    args: () => ({ ...selection(), before: pages.at(-1) }),
    everyMs: 2000,
    onAnswer: draw,
    onRefusal(failure) {
      if (failure.isOutage) return;
      show(bulk);
      show(list, h("p.warning", {}, theirs(failure.message)));
    },
  });

  const replay = (which) =>
    result.attempt(async () => {
      const { replayed, kept, reasons } = await call("letters/replay", which);
      refresh();
      const done = `Replayed ${counted(replayed, "letter")}.`;
      result.say(kept ? `${done} Kept ${number(kept)}: ${reasons.join("; ")}` : done, Boolean(kept));
    });

  const purge = async (which, what) =>
    (await confirmed(`Purge ${what}?`, "This cannot be undone.", "Purge")) &&
    result.attempt(async () => {
      const { purged } = await call("letters/purge", which);
      refresh();
      return `Purged ${counted(purged, "letter")}.`;
    });

  const matching = () => `all letters to ${selection().topic}${reason.value && ` whose reason has “${reason.value}”`}`;

  function turnPage(change) {
    change();
    refresh();
    list.focus({ preventScroll: true });
    scrollTo(0, 0);
  }

  function draw({ letters: found, has_more: hasMore, total, newest }) {
    if (!found.length && pages.length) return (pages.pop(), refresh());
    const isNarrowed = Boolean(topic.value || reason.value);
    const all = { ...selection(), before: newest + 1 }; // not those that come while the user decides
    const [scope, what] = isNarrowed ? ["matching", matching()] : ["all", counted(total, "letter")];
    const replayAll = async () =>
      (await confirmed(`Replay ${what}?`, "Those that pass today's rules go to their subscribers.", "Replay")) &&
      replay(all);
    show(
      bulk,
      Boolean(found.length) && [button(`Replay ${scope}`, replayAll), button(`Purge ${scope}`, () => purge(all, what))],
    );
    show(
      list,
      found.map(letter),
      !found.length &&
        h(
          "section.card",
          {},
          total
            ? empty(
                "No letter matches",
                `There are ${number(total)} in all. A filter matches whole topics, as sensors/# does.`,
              )
            : empty("No dead letters", "A message that breaks a rule, or that a group gives up, is kept here."),
        ),
      Boolean(found.length) &&
        h(
          "div.row.apart",
          { "data-key": "pages" },
          button("Newer", () => turnPage(() => pages.pop()), { disabled: !pages.length }),
          h("span.muted", {}, `${counted(total, "letter")} in all`),
          button("Older", () => turnPage(() => pages.push(found.at(-1).id)), { disabled: !hasMore }),
        ),
    );
  }

  function letter(each) {
    const only = { after: each.id - 1, before: each.id + 1 };
    const source = [
      theirs(each.identity),
      " (",
      theirs(each.client_id),
      ") at ",
      time(each.time),
      each.group && [" · group ", theirs(each.group)],
    ];
    return h(
      "article.card.letter",
      { "data-key": each.id, "aria-label": `Letter ${each.id}` },
      h(
        "div",
        {},
        h("div.row", {}, h("h2", {}, theirs(each.topic)), tag(each.kind, each.kind === "warned" ? "plain" : "bad")),
        h("p.muted", {}, `No. ${each.id} · `, source),
      ),
      h(
        "div.row.end",
        {},
        button("Replay", () => replay(only)),
        button("Purge", () => purge(only, `letter ${each.id}`)),
      ),
      h("pre.payload", {}, payload(each.payload)),
      h("p.reason", {}, theirs(each.reason)),
    );
  }

  const bar = h(
    "section.card.stack.toolbar",
    {},
    h("div.row.filters", {}, field("Topic filter", topic), field("Reason contains", reason), bulk),
    result,
  );
  return h("div.stack", {}, bar, list);
}
