"""BPE tokenizers of a few hundred tokens."""

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

# Each word becomes one token, merged from the left. "\n\n" spans the seam between a Thinking prompt and its answer,
# and "12" must never appear, because digits are split first.
WORDS = ["\n\n", "12", '":', '{"', '"}', "user", "assistant", "system", "User", " the", " total", " shop", " invoice"]
WORDS += ["ß", "ü", "€", "er"]

QWEN_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_SPECIAL += ["<|image_pad|>", "<|video_pad|>"]
SMOLVLM_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<global-img>"]
SMOLVLM_SPECIAL += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
SMOLVLM_SPECIAL += ["<fake_token_around_image>", "<image>", "<end_of_utterance>"]
GEMMA_SPECIAL = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"]
GEMMA_SPECIAL += ["<|image>", "<|image|>", "<image|>", "<|audio>", "<|audio|>", "<audio|>", "<|video|>"]
GLM_SPECIAL = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>"]
GLM_SPECIAL += [f"<|{end}_of_{kind}|>" for kind in ("image", "video") for end in ("begin", "end")]
GLM_PLAIN = ["<think>", "</think>", "<|image|>", "<|video|>"]


def byte_pair_tokenizer() -> Tokenizer:
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens = sorted(as_bytes.alphabet())
    merges = []
    for word in WORDS:
        [(symbols, _)] = as_bytes.pre_tokenize_str(word)
        for end in range(2, len(symbols) + 1):
            if symbols[:end] not in tokens:
                tokens.append(symbols[:end])
                merges.append((symbols[: end - 1], symbols[end - 1]))
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def qwen_tokenizer() -> Tokenizer:
    tokenizer = byte_pair_tokenizer()
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(r"\p{N}| ?\p{L}+| ?[^\s\p{L}\p{N}]+|\n+|\s+(?!\S)|\s+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.add_special_tokens(QWEN_SPECIAL)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    return tokenizer


def smolvlm_tokenizer() -> Tokenizer:
    tokenizer = byte_pair_tokenizer()
    digits = pre_tokenizers.Digits(individual_digits=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    tokenizer.add_special_tokens(SMOLVLM_SPECIAL)
    return tokenizer


def gemma_tokenizer() -> Tokenizer:
    """Characters with a mark for the space, and a token for each byte of any other character."""
    tokens = ["▁", "\n", *map(chr, range(33, 127)), *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = []
    for word in (word.replace(" ", "▁") for word in [*WORDS, "model", "thought"] if word.isascii()):
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    numbers = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(numbers, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(GEMMA_SPECIAL)
    return tokenizer


def glm_tokenizer() -> Tokenizer:
    """As published, the image's placeholder is an added token that is not special."""
    tokenizer = byte_pair_tokenizer()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(GLM_SPECIAL)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in GLM_PLAIN])
    return tokenizer
