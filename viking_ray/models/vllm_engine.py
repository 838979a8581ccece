"""A chat model on a vLLM engine that this process owns."""

import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

from viking_ray.errors import FailedPrecondition
from viking_ray.models.kinds import Prompt, Refused, Truncated, measured, report_call
from viking_ray.models.messages import messages
from viking_ray.models.spec import Model
from viking_ray.models.starting import loading, require


class VllmChat:
    def __init__(self, model: Model) -> None:
        require("vllm", "vllm")
        os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_DO_NOT_TRACK="1", DO_NOT_TRACK="1")  # It reports by default.
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # All of an engine's processes are on one machine.
        for library in ("GLOO", "NCCL") if sys.platform == "linux" else ():  # Their ports have no guard.
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # Neither threads nor CUDA survive a fork.
        settings: dict[str, Any] = {
            "model": os.path.expanduser(model.model),
            "max_model_len": model.context_tokens,
            "enable_prefix_caching": True,
            # Left free, a small model can fill its whole answer with white space.
            "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True},
        }
        if token := model.api_key.get_secret_value():
            os.environ["HF_TOKEN"] = token  # vLLM logs its arguments.
        if model.gpus and model.gpus > 1:
            settings |= {"tensor_parallel_size": int(model.gpus), "distributed_executor_backend": "mp"}
        elif model.gpus and model.gpus < 1:  # Ray does not divide a GPU's memory among those who share it.
            settings["gpu_memory_utilization"] = 0.9 * model.gpus
        self._model, self._settings, self._lock = model, settings | model.options, threading.Lock()
        self._llm: Any = self._start()

    @measured("vlm")
    def complete(self, prompts: Sequence[Prompt]) -> list[str | Refused]:
        with self._lock:
            self._llm = self._llm or self._start()
            try:
                refusals = [self._enqueue(prompt) for prompt in prompts]
                outputs = iter(self._llm.wait_for_completion(use_tqdm=False))  # In the order of the queue.
            except Exception as error:  # Whatever stayed in the queue would be taken for the next batch's answers.
                self.close()
                # Not an outage: this batch may be the cause. The next call starts another engine.
                raise RuntimeError(f"the engine failed ({type(error).__name__}: {error})") from error
        return [refusal or self._read(next(outputs), p) for p, refusal in zip(prompts, refusals, strict=True)]

    def close(self) -> None:
        """Ends the engine's processes, which frees its GPUs."""
        llm, self._llm = self._llm, None
        if llm:
            llm.llm_engine.engine_core.shutdown()

    def _start(self) -> Any:
        with loading(self._model):
            from vllm import LLM

            self._llm = LLM(**self._settings)
        if refusal := self._enqueue(Prompt("Be brief.", "Hello", 1)):  # Else every file would seem to be at fault.
            self.close()
            raise FailedPrecondition(f"{refusal} It does so for any prompt: choose an instruction-tuned model.")
        self._llm.wait_for_completion(use_tqdm=False)
        return self._llm

    def _enqueue(self, prompt: Prompt) -> Refused | None:
        """One at a time, since vLLM drops a whole batch for one bad prompt. They still run together."""
        from jinja2 import TemplateError
        from vllm import SamplingParams
        from vllm.exceptions import VLLMClientError
        from vllm.sampling_params import StructuredOutputsParams

        schema = StructuredOutputsParams(json=prompt.schema) if prompt.schema else None
        try:
            self._llm.enqueue_chat(
                messages(prompt, enforced=True),
                SamplingParams(temperature=0, max_tokens=prompt.max_tokens, structured_outputs=schema),
                use_tqdm=False,
                chat_template_kwargs={"enable_thinking": False},  # Reasoning would use up max_tokens.
            )
        except (VLLMClientError, TemplateError, ValueError, OSError) as error:  # The last is an unreadable image.
            return Refused(f"{self._model.name} refused the prompt: {str(error)[:400]}")
        return None

    def _read(self, output: Any, prompt: Prompt) -> str | Refused:
        length, answer = len(output.prompt_token_ids), output.outputs[0]
        report_call(length, len(answer.token_ids))
        if answer.finish_reason == "length" and len(answer.token_ids) < prompt.max_tokens:
            return Refused(f"The prompt's {length} tokens left {self._model.name} no room to finish its answer.")
        if answer.finish_reason == "length":
            return Truncated.at_limit(self._model.name, prompt.max_tokens)
        if answer.finish_reason != "stop":
            return Refused(f"{self._model.name} did not finish its answer (finish_reason={answer.finish_reason}).")
        return answer.text
