from strop.cli.chat import talk
from strop.cli.eval import is_first_process, print_measures
from strop.cli.parser import Call
from strop.errors import StropError
from strop.garbage import collector_paused
from strop.options import parse_options
from strop.options.inference import ChatOptions, InferOptions

_FOR_CHAT = {*ChatOptions.model_fields, "dataset_dir"}  # LLaMA-Factory's configs imply the last


def run(call: Call) -> None:
    options = parse_options(InferOptions, call.options, call.config)
    if options.dataset or options.val_dataset:
        with collector_paused():
            from strop.inference.batch import run_inference

        if (metrics := run_inference(options).metrics) and is_first_process():
            print_measures(metrics)
    elif needy := options.model_dump(exclude_defaults=True).keys() - _FOR_CHAT:
        raise StropError(f"{min(needy)} needs a dataset. Leave it out to chat.")
    else:
        given = options.model_fields_set & ChatOptions.model_fields.keys()
        talk(ChatOptions(**{name: getattr(options, name) for name in given}))
