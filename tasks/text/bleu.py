"""sacreBLEU, with the tokenizer that the target language needs."""

import re
from collections.abc import Sequence

from neurst_like.extras import require

# sacreBLEU's default splits at spaces, so in these scripts a whole sentence would be one word. The
# references tell the language, which a file's extension or a column's name may not.
_TOKENIZERS = {
    "char": re.compile(
        "[\u3041-\u30fa"  # Japanese kana. Its own tokenizer needs MeCab and a dictionary.
        "\u0e00-\u0fff"  # Thai, Lao and Tibetan.
        "\u1000-\u109f"  # Burmese.
        "\u1780-\u17ff]"  # Khmer.
    ),
    "zh": re.compile("[\u3400-\u9fff]"),
}


def bleu(translations: Sequence[str], references: Sequence[str]) -> float:
    metric = require("sacrebleu", "text").BLEU(force=True, tokenize=_tokenizer(references))
    return metric.corpus_score(list(translations), [list(references)]).score


def _tokenizer(references: Sequence[str]) -> str:
    """That of the script which most of the references use."""
    lines = [line for line in references if line]
    for name, script in _TOKENIZERS.items():
        if 2 * sum(1 for line in lines if script.search(line)) > len(lines):
            return name
    return "13a"
