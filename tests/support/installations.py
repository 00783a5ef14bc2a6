"""text-generation-webui installations, in its old and its new layout."""

import hashlib
import json
import os

import yaml

from tests.support.cards import picture

GREETING = ["<|BEGIN-VISIBLE-CHAT|>", "Welcome."]
TURN_TEMPLATE = {
    "user": "USER:",
    "bot": "BOT:",
    "turn_template": "<|user|> <|user-message|>\n<|bot|> <|bot-message|></s>\n",
    "context": "<|system-message|>\n\n",
    "system_message": "Help.",
}


def write_files(root, files):
    for relative, content in files.items():
        path = root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        is_json = path.suffix.lower() == ".json"
        text = content if isinstance(content, str | bytes) else (json.dumps if is_json else yaml.safe_dump)(content)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
    return root


def history(*rows, **metadata):
    return {"internal": rows, "visible": [["&lt;", "<audio>"] for _ in rows], "metadata": metadata}


def fingerprint(root):
    def of(path):
        return path.lstat().st_mtime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()

    return {path: of(path) for path in [root, *root.rglob("*")]}


def old_installation(root):
    files = {
        "server.py": "",
        "CMD_FLAGS.txt": "# Flags\r\n--listen --model Story-7B \\\r\n--n_ctx 4096 --flash-attn --api-key hunter2\r\n",
        "settings.yaml": {"mode": "chat-instruct", "character": "Ada", "name1": "Zoë", "user_bio": "A pilot."},
        "characters/Ada.yaml": {"name": "Ada Byron", "greeting": "Welcome.", "context": "She counts."},
        "characters/Ada.jpg": picture("JPEG"),
        "characters/Pyg.json": {"char_name": "Pyg", "char_persona": "Stone.", "char_greeting": "Hm."},
        "logs/chat/Ada/20240102-03-04-05.json": history(GREETING, ["Count to two", "One, two"]),
        "logs/instruct/Plans.json": history(["What now?", "Rest."]),
        "logs/Pyg_persistent.json": {"data": [["Move", "No"]], "data_visible": [["Move", "No"]]},
        "presets/min_p.yaml": "min_p: 0.05\n",
        "presets/Contrastive Search.yaml": "do_sample: false\ntop_k: 4\npenalty_alpha: 0.3\n",
        "prompts/QA.txt": "Question:\r\nAnswer:",
        "instruction-templates/Turns.yaml": TURN_TEMPLATE,
        "models/place-your-models-here.txt": "",
        "models/config.yaml": {".*": {"model_type": "llama"}},
        "models/config-user.yaml": {
            ".*7b": {"load_in_4bit": True, "quant_type": "nf4", "instruction_template": "Turns"},
            "Story-7B$": {"loader": "Transformers", "trust_remote_code": True, "gpu_memory_0": 5120, "cpu_memory": 0},
            "c++ (v2).gguf$": {"loader": "llamacpp_HF", "n_ctx": 8192, "n_gpu_layers": 0, "cache_4bit": True},
        },
        "models/Story-7B/config.json": {},
        "models/Story-7B/model.safetensors": "weights",
        "models/c++ (v2).gguf": "GGUF",
        "loras/style/adapter_config.json": {},
        "extensions/mine/script.py": "",
    }
    write_files(root, files)
    for age, name in enumerate(["instruct/Plans", "Pyg_persistent", "chat/Ada/20240102-03-04-05"]):
        os.utime(root / f"logs/{name}.json", (0, 1_700_000_000 - age))
    return root


def new_installation(root):
    reply = {"versions": [{"content": "Red"}, {"content": "Blue"}], "current_version_index": 0, "model_name": "m.gguf"}
    image = {"attachments": [{"name": "cat.png", "type": "image", "image_data": "data:image/png;base64,"}]}
    files = {
        "settings.yaml": {
            "preset": "Mine",
            "top_k": 20,
            "custom_token_bans": "5,6",
            "custom_stopping_strings": r"""'\nYou:', "a, b" """,
            "max_new_tokens": 300,
            "truncation_length": 4096,
            "add_bos_token": False,
            "custom_system_message": "Be brief.",
            "grammar_string": 'root ::= "yes" | "no"',
            "user": "Me",
            "name1": "Zoë",
            "chat_style": "wpp",
        },
        "characters/Ada.yaml": {"name": "Ada", "greeting": "Welcome.", "context": "She counts."},
        "users/Me.yaml": {"name": "Zoë", "user_bio": "A pilot."},
        "users/Me.png": picture("PNG"),
        "logs/chat_state.json": {"last_chats": {}},
        "logs/chat/Ada/20250102-03-04-05.json": history(
            GREETING, ["A colour?", "Red"], assistant_1=reply, user_1=image
        ),
        "logs/chat/Ada/20250103-03-04-05.json": history(GREETING),
        "logs/notebook/Tale.txt": "Once",
        "presets/Mine.yaml": "temperature: 1.2\ntop_k: 40\n",
        "instruction-templates/Plain.jinja": "{{ bos_token }}{{ messages[-1].content }}",
        "models/set/big-00001-of-00002.gguf": "GGUF",
        "models/set/big-00002-of-00002.gguf": "GGUF",
        "models/set/small.gguf": "GGUF",
        "models/set/mmproj-f16.gguf": "GGUF",
        "models/config-user.yaml": {"set/small.gguf$": {"ctx_size": 2048, "cache_type": "q8_0", "batch_size": 512}},
    }
    write_files(root / "user_data", files)
    return write_files(root, {"server.py": ""})
