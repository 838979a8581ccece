"""Extraction with a real LLM. One this small shows that the parts fit, and that its mistakes are survived."""

from viking_ray import SyncOpenViking

CONFIG = """
[llm]
provider = "vllm"
model = "HuggingFaceTB/SmolLM2-360M-Instruct"
context_tokens = 2048
options = { dtype = "float32", enforce_eager = true }
"""
SAID = ["I drink green tea every morning.", "That sounds calming.", "Remember that staging uses port 8443."]


def test_a_conversation_becomes_memories(tmp_path):
    (config := tmp_path / "config.toml").write_text(CONFIG)
    with SyncOpenViking(tmp_path / "store", embedder="static", config=config) as client:
        for number, text in enumerate(SAID):
            client.add_message("chat", ("user", "assistant")[number % 2], text)
        made = client.extract_session("chat")
        print(*(f"{memory.category}: {memory.abstract}" for memory in made), sep="\n")
        assert client.get_session("chat").llm_token_usage.completion_tokens > 0
        assert any("8443" in memory.abstract for memory in made)
        assert any("tea" in memory.abstract for memory in made)  # No rule takes that sentence.
        assert all(client.attrs(memory.uri).attrs.sources for memory in made)
