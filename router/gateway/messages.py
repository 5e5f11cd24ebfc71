"""The parts of Envoy's ext_proc protocol and of gRPC's health protocol that the picker uses.

Only field numbers and types reach the wire, so they are declared here under the router's own package.
The published Envoy packages either overwrite OpenTelemetry's files or parse in pure Python.
"""

from typing import Any, Final

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2

_PACKAGE: Final = "prefix_router.gateway"
_Field: Final = descriptor_pb2.FieldDescriptorProto
_SCALARS: Final = {
    "bool": _Field.TYPE_BOOL,
    "bytes": _Field.TYPE_BYTES,
    "enum": _Field.TYPE_INT32,
    "string": _Field.TYPE_STRING,
}

# Each field is "number name type", then "repeated" or "oneof" if it is.
_MESSAGES: Final = {
    "ProcessingRequest": (
        "2 request_headers HttpHeaders oneof",
        "3 response_headers HttpHeaders oneof",
        "4 request_body HttpBody oneof",
        "5 response_body HttpBody oneof",
        "6 request_trailers Empty oneof",
        "7 response_trailers Empty oneof",
        "8 metadata_context Metadata",
        "11 protocol_config ProtocolConfiguration",
    ),
    "ProtocolConfiguration": ("1 request_body_mode enum", "2 response_body_mode enum"),
    "Metadata": ("1 filter_metadata Namespace repeated",),
    "Namespace": ("1 key string", "2 value Struct"),
    "HttpHeaders": ("1 headers HeaderMap", "3 end_of_stream bool"),
    "HeaderMap": ("1 headers HeaderValue repeated",),
    "HeaderValue": ("1 key string", "2 value bytes", "3 raw_value bytes"),
    "HttpBody": ("1 body bytes", "2 end_of_stream bool"),
    "ProcessingResponse": (
        "1 request_headers Response oneof",
        "2 response_headers Response oneof",
        "3 request_body Response oneof",
        "4 response_body Response oneof",
        "5 request_trailers Empty oneof",
        "6 response_trailers Empty oneof",
        "7 immediate_response ImmediateResponse oneof",
        "8 dynamic_metadata Struct",
    ),
    "Response": ("1 response CommonResponse",),
    "CommonResponse": (
        "2 header_mutation HeaderMutation",
        "3 body_mutation BodyMutation",
        "5 clear_route_cache bool",
    ),
    "HeaderMutation": ("1 set_headers HeaderValueOption repeated", "2 remove_headers string repeated"),
    "HeaderValueOption": ("1 header HeaderValue", "3 append_action enum"),
    "BodyMutation": ("3 streamed_response HttpBody",),
    "ImmediateResponse": (
        "1 status HttpStatus",
        "2 headers HeaderMutation",
        "3 body bytes",
        "5 details string",
    ),
    "HttpStatus": ("1 code enum",),
    "Empty": (),
    "HealthCheckRequest": ("1 service string",),
    "HealthCheckResponse": ("1 status enum",),
}

FULL_DUPLEX_STREAMED: Final = 4
OVERWRITE_IF_EXISTS_OR_ADD: Final = 2
SERVING: Final = 1
NOT_SERVING: Final = 2
SERVICE_UNKNOWN: Final = 3


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(
        name="prefix_router/gateway.proto",
        package=_PACKAGE,
        syntax="proto3",
        dependency=[struct_pb2.DESCRIPTOR.name],
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field_name, kind, *how in map(str.split, fields):
            field = message.field.add(
                number=int(number), name=field_name, type=_SCALARS.get(kind, _Field.TYPE_MESSAGE)
            )
            field.label = _Field.LABEL_REPEATED if "repeated" in how else _Field.LABEL_OPTIONAL
            if kind not in _SCALARS:
                field.type_name = ".google.protobuf.Struct" if kind == "Struct" else f".{_PACKAGE}.{kind}"
            if "oneof" in how:
                field.oneof_index = 0
                if not message.oneof_decl:
                    message.oneof_decl.add(name="kind")
    built = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(built.message_types_by_name[name]) for name in _MESSAGES}


_CLASSES: Final = _classes()
ProcessingRequest: Final = _CLASSES["ProcessingRequest"]
ProcessingResponse: Final = _CLASSES["ProcessingResponse"]
HealthCheckRequest: Final = _CLASSES["HealthCheckRequest"]
HealthCheckResponse: Final = _CLASSES["HealthCheckResponse"]
