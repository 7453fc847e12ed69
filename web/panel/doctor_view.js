import { h, setText } from "./dom.js";
import { Problem } from "./problem.js";

const IDLE = "Tests the card, and times its kernels. Add the report to any bug report.";
const RUNNING = "Checking. This can take a minute, and a prompt that runs meanwhile spoils the timings.";
// The command gives a row's label this many columns, and begins the rest of a long row after as many spaces.
const LABEL_COLUMNS = 20;

/** Runs `paged-quant doctor` on the server, and shows its report. */
export class DoctorView {
  #client;
  #result = { summary: IDLE, passed: true };
  #note = h("p", { class: "pq-muted", "aria-live": "polite" }, IDLE);
  #problem = new Problem();
  #start = h("button", { type: "button" }, "Run doctor");
  #save = h("a", { download: "paged-quant-doctor.txt", hidden: "" }, "Save the report");
  #report = h("div", { class: "pq-report", tabindex: 0, hidden: "" });
  element = h(
    "section",
    { class: "pq-doctor" },
    h("h3", {}, "This machine"),
    this.#note,
    h("div", { class: "pq-row" }, this.#start, this.#save),
    this.#problem.element,
    this.#report,
  );

  constructor(client) {
    this.#client = client;
    this.#start.addEventListener("click", () => this.#run());
  }

  async #run() {
    this.#start.disabled = true;
    this.#problem.clear();
    this.#show({ summary: RUNNING, passed: true });
    try {
      this.#result = await this.#client.doctor();
    } catch (error) {
      this.#problem.show(error);
    }
    this.#show(this.#result);
    this.#start.disabled = false;
  }

  #show({ summary, passed, report = "" }) {
    setText(this.#note, summary);
    this.#note.className = passed ? "pq-muted" : "pq-problem";
    this.#report.replaceChildren(...cells(report));
    this.#save.href = `data:text/plain;charset=utf-8,${encodeURIComponent(report)}`;
    this.#report.hidden = this.#save.hidden = !report;
  }
}

/** The report is laid out for a wide terminal. Here each row wraps beside its label. */
function cells(report) {
  const body = report.replace(/^Result\n( {2}.*\n)+/m, "");
  const lines = body.replaceAll(`\n${" ".repeat(LABEL_COLUMNS)}`, " ").split("\n");
  return lines.filter(Boolean).flatMap((line) => {
    if (!line.startsWith(" ")) return h("strong", {}, line);
    // Such as a line of a traceback.
    if (line[LABEL_COLUMNS - 1] !== " ") return h("span", { class: "pq-whole" }, line);
    const label = line.slice(2, LABEL_COLUMNS).trimEnd();
    return [h("span", { class: "pq-muted" }, label), h("span", {}, line.slice(LABEL_COLUMNS))];
  });
}
