"""One file a family of encoders. Import, export and the swap all read it."""

from bert_engine.models.config import EncoderConfig
from bert_engine.models.families.bert import Bert
from bert_engine.models.families.deberta import Deberta
from bert_engine.models.families.distilbert import DistilBert
from bert_engine.models.families.electra import Electra
from bert_engine.models.families.esm import Esm
from bert_engine.models.families.eurobert import EuroBert
from bert_engine.models.families.family import Family
from bert_engine.models.families.gte import Gte
from bert_engine.models.families.megatron_bert import MegatronBert
from bert_engine.models.families.modernbert import ModernBert
from bert_engine.models.families.mpnet import Mpnet
from bert_engine.models.families.nomic_bert import NomicBert
from bert_engine.models.families.qwen3 import Qwen3
from bert_engine.models.families.roberta import Camembert, Roberta, XlmRoberta
from bert_engine.models.families.vit import Vit

_ALL = (
    *(Bert, Roberta, XlmRoberta, Camembert, Electra, DistilBert, MegatronBert, Mpnet),
    *(ModernBert, Esm, NomicBert, Gte, EuroBert, Deberta, Qwen3, Vit),
)
FAMILIES: dict[str, Family] = {kind.model_type: kind() for kind in _ALL}


def family_of(config: EncoderConfig) -> Family:
    return FAMILIES[config.family]
