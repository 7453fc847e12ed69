import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { compareView } from "../panel/compare_view.js";

const post = (route, body) => api.fetchApi(route, { method: "POST", body: JSON.stringify(body) });
const pause = () => new Promise((resume) => setTimeout(resume, 500));

async function secondsOf(takeOver) {
  await post("/free", { free_memory: true });
  await pause();
  const { output: prompt } = await app.graphToPrompt();
  const answer = await post("/prompt", { prompt, extra_data: { paged_quant: { take_over: takeOver } } });
  const { prompt_id: id, error } = await answer.json();
  if (error) throw new Error(error.message);
  for (;;) {
    await pause();
    const status = (await (await api.fetchApi(`/history/${id}`)).json())[id]?.status;
    if (status && !status.completed) throw new Error("The workflow did not finish.");
    if (status) return (status.messages.at(-1)[1].timestamp - status.messages[0][1].timestamp) / 1000;
  }
}

app.registerExtension({ name: "paged_quant.compare", setup: () => compareView.connect(secondsOf) });
