// Topics: the tree, one topic's last value and rules, and a box to publish from.

import { call, poll } from "./api.js";
import { h, show } from "./dom.js";
import {
  card,
  code,
  counted,
  empty,
  field,
  form,
  input,
  number,
  outcome,
  payload,
  size,
  table,
  tag,
  theirs,
  time,
} from "./parts.js";

const FEW = 30; // with no more topics than this, the tree starts out open

// These outlast the view, so that it comes back as it was left.
const opened = new Set();
const closed = new Set();
const longer = [];
let chosen = null;

export function topics(signal) {
  const search = input({
    type: "search",
    placeholder: "Find a topic",
    "aria-label": "Find a topic",
    oninput: () => refresh(),
  });
  const tree = h("div.tree", { role: "tree", tabindex: 0, "aria-label": "Topics", onkeydown: onKey });
  const [count, notes, detail] = [h("span.muted"), h("div"), h("div.stack")];
  const box = publishBox(() => (refresh(), describe()));
  let rows = [];
  let cursor = null;

  const refresh = poll(signal, {
    name: "topics/tree",
    args: () => ({ opened: [...opened], longer, search: search.value }),
    onAnswer(answer) {
      rows = answer.rows;
      const shut = rows.filter((row) => row.topics && !opened.has(row.path) && !closed.has(row.path));
      if (answer.count <= FEW && shut.length) (shut.forEach((row) => opened.add(row.path)), refresh());
      show(count, counted(answer.count, "topic"));
      show(notes, remarks(answer, search.value));
      draw();
    },
  });
  const describe = poll(signal, {
    name: "topics/describe",
    args: () => chosen !== null && { topic: chosen },
    onAnswer: (answer) => show(detail, description(chosen, answer)),
  });

  const keyOf = (row) => `${"more" in row ? "+" : "="}${row.path}`;
  const isOpen = (row) => Boolean(row.topics) && opened.has(row.path);

  function draw() {
    show(tree, rows.map(item));
    tree.hidden = !rows.length;
    const index = rows.findIndex((row) => keyOf(row) === cursor);
    if (index < 0) tree.removeAttribute("aria-activedescendant");
    else tree.setAttribute("aria-activedescendant", `row${index}`);
  }

  function item(row, index) {
    const attributes = {
      role: "treeitem",
      id: `row${index}`,
      class: keyOf(row) === cursor && "cursor",
      "data-key": keyOf(row),
      "aria-level": row.depth + 1,
      "aria-expanded": Boolean(row.topics) && String(isOpen(row)),
      "aria-selected": String(Boolean(row.is_topic) && row.path === chosen),
      vars: { "--depth": Math.min(row.depth, 12) },
      onclick: () => activate(row),
    };
    if ("more" in row)
      return h(
        "div",
        attributes,
        h("span.more", {}, row.more ? `Show more of the other ${number(row.more)}` : "More match; type on"),
      );
    const name = h(
      "span.name",
      {},
      row.name.trim() ? theirs(row.name) : h("i.muted", {}, row.name ? "blank level" : "empty level"),
    );
    return h(
      "div",
      attributes,
      name,
      h("span.value", {}, row.payload && payload(row.payload)),
      Boolean(row.topics) && tag(number(row.topics)),
    );
  }

  function setOpen(row, isToOpen) {
    (isToOpen ? opened : closed).add(row.path);
    (isToOpen ? closed : opened).delete(row.path);
    refresh();
  }

  function activate(row) {
    cursor = keyOf(row);
    if (row.more) (longer.push(row.path), refresh());
    if (row.topics && !(row.is_topic && isOpen(row) && row.path !== chosen)) setOpen(row, !isOpen(row));
    if (row.is_topic) (box.aimAt((chosen = row.path)), describe());
    draw();
  }

  function onKey(event) {
    const index = rows.findIndex((row) => keyOf(row) === cursor);
    const row = rows[index];
    const moveTo = (target) => {
      if (!target) return;
      cursor = keyOf(target);
      draw();
      tree.querySelector(".cursor").scrollIntoView({ block: "nearest" });
    };
    const action = {
      ArrowDown: () => moveTo(rows[index + 1]),
      ArrowUp: () => moveTo(rows[index - 1]),
      Home: () => moveTo(rows[0]),
      End: () => moveTo(rows.at(-1)),
      ArrowRight: () => row?.topics && (isOpen(row) ? moveTo(rows[index + 1]) : setOpen(row, true)),
      ArrowLeft: () =>
        row &&
        (isOpen(row) ? setOpen(row, false) : moveTo(rows.slice(0, index).findLast((each) => each.depth < row.depth))),
      Enter: () => row && activate(row),
      " ": () => row && activate(row),
    }[event.key];
    if (!action || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  }

  show(
    detail,
    h("section.card", {}, empty("No topic is chosen", "Choose one to see its last value and the rules that apply.")),
  );
  const left = h(
    "section.card.stack",
    { "aria-label": "Tree" },
    h("div.row.apart", {}, h("h2", {}, "Topics"), count),
    search,
    notes,
    tree,
  );
  return h("div.halves", {}, left, h("div.stack", {}, detail, box));
}

function remarks({ rows, problem, filter, is_full: isFull, is_cut: isCut }, search) {
  return [
    problem && h("p.warning", {}, "Cannot watch ", code(filter), ": ", theirs(problem)),
    isFull &&
      h(
        "p.warning",
        {},
        "There are too many topics to keep. Narrow them with ",
        code("securebroker console --watch FILTER"),
        ".",
      ),
    isCut && h("p.warning", {}, "The list is cut short. Close some levels, or search."),
    !rows.length &&
      (search
        ? empty("No topic has that in its name", "The search covers the topics seen so far.")
        : empty("No topics yet", "One shows here once it is declared, retained or published to. Try the Publish box.")),
  ];
}

function description(topic, { last, may, rules, policies, declared, retained }) {
  const lines = [...rules, ...policies.map((policy) => ({ ...policy, isPolicy: true }))];
  const row = (line) => [
    [code(theirs(line.text)), " ", line.warns && tag("only warns"), line.isPolicy && tag("policy")],
    theirs(line.filter),
    line.line,
  ];
  const verbs = Object.keys(may).filter((verb) => may[verb]);
  return h(
    "section.card.stack",
    { "aria-label": "Chosen topic" },
    h(
      "div.row",
      {},
      h("h2", {}, theirs(topic)),
      declared && tag("declared"),
      retained && tag("has a retained message"),
    ),
    last
      ? [
          h("pre.payload", { tabindex: 0 }, payload(last.payload)),
          h(
            "p.muted",
            {},
            "From ",
            theirs(last.sender),
            " at ",
            time(last.time),
            ` · ${size(last.payload.size)} · ${counted(last.count, "message")} seen`,
          ),
        ]
      : h("p.muted", {}, "No message has been seen here yet."),
    lines.length
      ? table(["Rule", "From the block", "Line#"], lines.map(row))
      : h("p", {}, "No rule applies, so any payload passes."),
    h("p.muted", {}, `You may ${verbs.length ? new Intl.ListFormat("en").format(verbs) : "do nothing"} here.`),
  );
}

function publishBox(onPublished) {
  const topic = input({ required: true, placeholder: "sensors/7/temp", value: chosen });
  const text = h("textarea", {
    rows: 3,
    spellcheck: "false",
    onkeydown: (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && text.form.requestSubmit(),
  });
  const retain = h("input", { type: "checkbox" });
  const result = outcome();
  const publish = async () => {
    await call("publish", { topic: topic.value, text: text.value, retain: retain.checked });
    onPublished();
    return `Accepted at ${time(Date.now() / 1000).textContent}.`;
  };
  const actions = h("div.row.apart", {}, h("label.row", {}, retain, "Retain"), h("button.primary", {}, "Publish"));
  const box = card(
    "Publish",
    form(".stack", () => result.attempt(publish), field("Topic", topic), field("Payload", text), actions, result),
  );
  box.aimAt = (name) => ((topic.value = name), result.say(""));
  return box;
}
