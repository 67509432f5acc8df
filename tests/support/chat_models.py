"""A tiny random Llama in transformers' format, laid out as SmolLM2 is, and a Hub to serve it."""

import contextlib
import hashlib
import http.server
import json
import re
import threading

import numpy as np
import safetensors.numpy

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
AWKWARD = [
    "",
    "user assistant system",
    "It's 12345.\n\nDON'T  stop \n",
    "def f():\n    return (a,\tb)   ",
    "caf\u00e9\u00a0\u00a0\u732b\u3000\U0001f642 \u096c \u0663\u0664",
    "aaaaaaa <|im_end|>\n <|im_start|><|im_x \x04\x85 a",
]


def byte_pairs(words=None):
    """A tokenizer that splits as SmolLM2's does, or else by the pattern `words`."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

    first = pre_tokenizers.Split(Regex(words), "isolated") if words else pre_tokenizers.Digits(True)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not words)
    tokenizer = Tokenizer(models.BPE(ignore_merges=bool(words)))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = sorted({*to_bytes.alphabet()} - {"\u0104"})  # SmolLM2 lacks the byte 4, too.
    options = {"special_tokens": MARKS, "initial_alphabet": alphabet, "show_progress": False}
    texts = [text.replace("\x04", "") for text in AWKWARD]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=400, **options))
    return tokenizer


def llama(folder, template=CHATML, seed=0, **settings):
    folder.mkdir(parents=True)
    (tokenizer := byte_pairs()).save(str(folder / "tokenizer.json"))
    marks = {"bos_token": MARKS[1], "eos_token": MARKS[2], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(marks))
    size, width = tokenizer.get_vocab_size(), 16
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": size}
    config |= {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
    config |= {"rope_theta": 10000, "rms_norm_eps": 1e-5, "eos_token_id": [2, 0]}
    (folder / "config.json").write_text(json.dumps(config | settings))
    kernels = [f"self_attn.{x}" for x in "qkvo"] + [f"mlp.{x}" for x in ("gate", "up", "down")]
    shapes = {f"layers.0.{name}_proj": (width, width) for name in kernels}
    norms = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
    shapes |= dict.fromkeys(norms, (width,)) | {"embed_tokens": (size, width)}
    rng = np.random.default_rng(seed)
    weights = {f"model.{n}.weight": rng.standard_normal(s, "float32") for n, s in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


def chat(*texts):
    """The user and the assistant take turns."""
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


class Hub(http.server.ThreadingHTTPServer):
    """Serves the repository `org/model` on loopback, as the Hugging Face Hub does.

    Attributes:
        revisions: The commit of each branch, tag and commit.
        status: If set, what every request is answered with.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.folders, self.status = {}, {}, None

    def push(self, folder, *names):
        commit = hashlib.sha1(bytes(folder)).hexdigest()
        self.revisions |= dict.fromkeys(["main", commit, *names], commit)
        self.folders[commit] = folder
        return commit

    @contextlib.contextmanager
    def serving(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        with self:
            yield self
            self.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        found = re.fullmatch(r"(?:/api/models)?/org/model/(\w+)/([^/]+)/?(.*)", path)
        if hub.status or not found or found[2] not in hub.revisions:
            return self._answer(hub.status or 404)
        commit = hub.revisions[found[2]]
        files = {file.name: file.read_bytes() for file in hub.folders[commit].iterdir()}
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if found[1] == "resolve":
            return self._answer(200, files[found[3]], ETag=tags[found[3]], X_Repo_Commit=commit)
        tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files]
        facts = tree if found[1] == "tree" else {"id": "org/model", "sha": commit}
        return self._answer(200, json.dumps(facts).encode())

    do_HEAD = do_GET

    def _answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass
