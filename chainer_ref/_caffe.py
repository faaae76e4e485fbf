"""Lets `chainer.links.caffe` import. Protobuf 4 and later reject the generated code of its schema, `caffe_pb2`."""

import ast
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_MODULE_NAME = "chainer.links.caffe.protobuf3.caffe_pb2"


class CaffeSchemaImporter:
    """Builds that module from the serialised schema in its source, as current generated code does."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _MODULE_NAME or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Use the default module type."""

    def exec_module(self, module: ModuleType) -> None:
        from google.protobuf import descriptor_pool  # type: ignore[import-untyped]
        from google.protobuf.internal import builder  # type: ignore[import-untyped]

        nodes = ast.walk(ast.parse(Path(str(module.__file__)).read_bytes()))
        argument = next(node for node in nodes if isinstance(node, ast.keyword) and node.arg == "serialized_pb")
        assert isinstance(argument.value, ast.Call)  # `_b("...")`, which encodes the literal as Latin-1
        schema = ast.literal_eval(argument.value.args[0]).encode("latin1")
        # A private pool, since another library may register its own caffe.proto.
        descriptor = vars(module)["DESCRIPTOR"] = descriptor_pool.DescriptorPool().AddSerializedFile(schema)
        builder.BuildMessageAndEnumDescriptors(descriptor, vars(module))
        builder.BuildTopDescriptorsAndMessages(descriptor, module.__name__, vars(module))
