import { problemOf } from "./client.js";
import { h, setText } from "./dom.js";

const NOTES = {
  idle: "Tests the card, and times its kernels. Add the report to any bug report.",
  running: "Checking. This can take a minute, and a prompt that runs meanwhile spoils the timings.",
  passed: "Every check ran.",
  failed: "A check failed. The report says which.",
};

/** Runs `paged-quant doctor` on the server, and shows its report. */
export class DoctorView {
  #client;
  #note = h("p", { class: "pq-muted", "aria-live": "polite" }, NOTES.idle);
  #start = h("button", { type: "button" }, "Run doctor");
  #save = h("a", { download: "paged-quant-doctor.txt", hidden: "" }, "Save the report");
  #report = h("pre", { class: "pq-report", tabindex: 0, hidden: "" });
  element = h(
    "section",
    { class: "pq-doctor" },
    h("h3", {}, "This machine"),
    this.#note,
    h("div", { class: "pq-row" }, this.#start, this.#save),
    this.#report,
  );

  constructor(client) {
    this.#client = client;
    this.#start.addEventListener("click", () => this.#run());
  }

  async #run() {
    this.#start.disabled = true;
    this.#say(NOTES.running);
    try {
      const { report, passed } = await this.#client.doctor();
      setText(this.#report, report);
      this.#save.href = `data:text/plain;charset=utf-8,${encodeURIComponent(report)}`;
      this.#report.hidden = this.#save.hidden = false;
      this.#say(passed ? NOTES.passed : NOTES.failed, !passed);
    } catch (error) {
      this.#say(problemOf(error), true);
    }
    this.#start.disabled = false;
  }

  #say(text, isProblem = false) {
    setText(this.#note, text);
    this.#note.className = isProblem ? "pq-problem" : "pq-muted";
  }
}
