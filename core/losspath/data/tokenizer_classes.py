"""Select the tokenizer class that transformers' AutoTokenizer uses for a checkpoint."""

from fnmatch import fnmatch
from typing import Any

GENERIC_CLASS = "TokenizersBackend"
"""The class that uses tokenizer.json unchanged."""

_GENERIC_ALIASES = ("PreTrainedTokenizer", "PythonBackend", GENERIC_CLASS)

# The default class of each causal model type, and of each other type whose class losspath
# reproduces.
# tests/library/test_tokenizer_classes.py checks these tables against the installed transformers.
_MODEL_TYPES_BY_CLASS = {
    GENERIC_CLASS: """
        EvollaModel arctic aria beam bigbird_pegasus canary chatlm cohere_asr ernie4_5 ernie4_5_moe
        flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_image glmasr got_ocr2
        gpt_bigcode gradium_phonon_tts granite granitemoe granitemoehybrid granitemoeshared
        h2ovl_chat hyperclovax hyperclovax_vlm internlm2 internlm3 iquestcoder jamba kimi_k25
        kimi_linear kosmos-2 llava llava_next mimo_v2_flash minicpm3 minicpm_ocr minicpmv
        minicpmv4_6 minicpmv4_7 minimax_m2 ministral ministral3 mistral mistral3 mistral_large4
        mixtral modernbert modernbert-decoder molmo molmo2 nemo_speechlm nemotron nvfp4
        nystromformer olmo2 olmo3 olmo_hybrid omniasr opencua openvla paddleocr_vl pegasus_x
        persimmon phi3 phi3_v phimoe pix2struct pixtral pocket_tts smolvlm stablelm step3_vl umt5
        vipllava voxtral voxtral_realtime xlm-roberta-xl
    """,
    "GPT2Tokenizer": """
        blip-2 codegen dbrx emu3 gpt2 gpt_neo gptj hyperclovax_vision_v2 instructblip
        instructblipvideo jais2 opt phi starcoder2
    """,
    "GPTNeoXTokenizer": "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv xlstm",
    "GemmaTokenizer": """
        diffusion_gemma gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma
        shieldgemma2 t5gemma zaya
    """,
    "LlamaTokenizer": "idefics idefics2",
    "Qwen2Tokenizer": """
        audioflamingo3 colqwen2 cosmos3_omni dots3_note fun_asr_nano hunyuan_vl internvl lighton_ocr
        llava_onevision1_5 moss_transcribe_diarize ovis2 qianfan_ocr qwen2 qwen2_5_omni qwen2_5_vl
        qwen2_audio qwen2_moe qwen2_vl qwen3 qwen3_asr qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl
        qwen3_vl_moe vibevoice
    """,
    "Qwen3_5Tokenizer": """
        qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen4 qwen4_exp qwen4_moe qwen4_moe_text
        qwen4_text
    """,
    "BertTokenizer": "bert electra ernie git megatron-bert",
    "BigBirdTokenizer": "big_bird",
    "BioGptTokenizer": "biogpt",
    "BlenderbotSmallTokenizer": "blenderbot-small",
    "BlenderbotTokenizer": "blenderbot",
    "CTRLTokenizer": "ctrl",
    "CamembertTokenizer": "camembert",
    "CohereTokenizer": "cohere cohere2",
    "CpmAntTokenizer": "cpmant",
    "ErgoTokenizer": "ergo",
    "GPTNeoXJapaneseTokenizer": "gpt_neox_japanese",
    "MBartTokenizer": "mbart",
    "MvpTokenizer": "mvp",
    "OpenAIGPTTokenizer": "openai-gpt",
    "PLBartTokenizer": "plbart",
    "PegasusTokenizer": "pegasus",
    "ProphetNetTokenizer": "prophetnet",
    "ReformerTokenizer": "reformer",
    "RemBertTokenizer": "rembert",
    "RoCBertTokenizer": "roc_bert",
    "RoFormerTokenizer": "roformer",
    "RobertaTokenizer": "bart data2vec-text roberta roberta-prelayernorm",
    "T5Tokenizer": "musicgen musicgen_melody",
    "WhisperTokenizer": "whisper",
    "XGLMTokenizer": "xglm",
    "XLMRobertaTokenizer": "trocr xlm-roberta xmod",
    "XLMTokenizer": "xlm",
    "XLNetTokenizer": "xlnet",
}
_DEFAULT_CLASSES = {
    model_type: class_name
    for class_name, model_types in _MODEL_TYPES_BY_CLASS.items()
    for model_type in model_types.split()
}
# For these model types, the default class overrides the class that the checkpoint declares.
_OVERRIDING_MODEL_TYPES = """
    arctic chatlm cohere_asr ernie4_5 ernie4_5_moe fuyu h2ovl_chat hyperclovax hyperclovax_vision_v2
    hyperclovax_vlm internlm2 internlm3 iquestcoder jamba llava llava_next minicpm3 minicpmv
    minimax_m2 modernbert modernbert-decoder molmo molmo2 nemotron nvfp4 opencua openvla
    paddleocr_vl phi3 phi3_v phimoe qwen2 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp siglip2
    smolvlm step3_vl vipllava
"""
_GENERIC_HUB_IDS = (
    "allenai/dolma2-tokenizer",
    "deepseek-ai/deepseek-coder-*",
    "deepseek-ai/deepseek-r1-distill-llama-*",
    "google/umt5-small",
    "naver-clova-ix/donut-*",
    "salesforce/blip2-flan-t5-*",
    "salesforce/blip2-opt-*",
    "salesforce/instructblip-flan-t5-*",
    "stepfun-ai/step-3.7-*",
)


def select_tokenizer_class(
    model_config: dict[str, Any], tokenizer_config: dict[str, Any], model_name: str = ""
) -> str:
    """Return the class name without the suffix "Fast", or "" if the checkpoint implies no class.

    `model_config` and `tokenizer_config` are the contents of config.json and tokenizer_config.json.
    `model_name` is the hub id, because AutoTokenizer has exceptions for some repositories.
    """
    model_type = model_config.get("model_type")
    default_class = _DEFAULT_CLASSES.get(model_type or "", "")
    declared_class = (
        tokenizer_config.get("tokenizer_class") or model_config.get("tokenizer_class") or ""
    )
    declared_class = declared_class.removesuffix("Fast")
    if declared_class in _GENERIC_ALIASES:
        declared_class = GENERIC_CLASS

    auto_map = tokenizer_config.get("auto_map")
    has_remote_class = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    if not has_remote_class:
        repository = model_name.partition("@")[0].lower()
        if any(fnmatch(repository, pattern) for pattern in _GENERIC_HUB_IDS):
            return GENERIC_CLASS
        overriding_types = _OVERRIDING_MODEL_TYPES.split()
        is_overridden = (
            model_type in overriding_types or model_config.get("model_name") in overriding_types
        )
        if default_class == GENERIC_CLASS or (default_class and is_overridden):
            return default_class
    return declared_class or default_class
