"""One file a family of encoders. Import, export and the swap all read it."""

from engine.models.config import EncoderConfig
from engine.models.families.bert import Bert
from engine.models.families.distilbert import DistilBert
from engine.models.families.electra import Electra
from engine.models.families.esm import Esm
from engine.models.families.eurobert import EuroBert
from engine.models.families.family import Family
from engine.models.families.gte import Gte
from engine.models.families.megatron_bert import MegatronBert
from engine.models.families.modernbert import ModernBert
from engine.models.families.mpnet import Mpnet
from engine.models.families.nomic_bert import NomicBert
from engine.models.families.roberta import Camembert, Roberta, XlmRoberta
from engine.models.families.vit import Vit

_ALL = (
    *(Bert, Roberta, XlmRoberta, Camembert, Electra, DistilBert, MegatronBert, Mpnet),
    *(ModernBert, Esm, NomicBert, Gte, EuroBert, Vit),
)
FAMILIES: dict[str, Family] = {kind.model_type: kind() for kind in _ALL}


def family_of(config: EncoderConfig) -> Family:
    return FAMILIES[config.family]
