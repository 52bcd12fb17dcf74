"""The service's messages. They check what comes in, and make the OpenAPI schema."""

from importlib.metadata import version
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import models_json_schema


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Message(_Strict):
    role: Literal["system", "user", "assistant"]
    content: str


class SamplingParams(_Strict):
    """What is left out is the judge's own setting."""

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    max_new_tokens: int | None = Field(None, ge=1)


class GenerateRequest(_Strict):
    messages: list[Message] = Field(min_length=1, max_length=1000)
    sampling_params: SamplingParams | None = None
    route_key: str | None = Field(None, description="A judge's name. Default: the only one, or else __default__.")


class GenerateResponse(BaseModel):
    response: str


class InstanceHealth(BaseModel):
    status: Literal["healthy", "unhealthy"]
    live_engines: int
    num_engines: int


class Health(BaseModel):
    status: Literal["healthy", "unhealthy"]
    service: str = "genrm"
    error: str | None = None
    instances: dict[str, InstanceHealth]


class InstanceMetrics(BaseModel):
    model_path: str
    num_gpus: int = Field(description="Its budget; 0 if it has none.")
    num_engines: int
    live_engines: int
    in_flight: int
    answered: int
    failed: int
    rejected: int = Field(description="Requests that got 429 or 503 without reaching an engine.")
    seconds: float = Field(description="Summed over the answered requests.")


class Metrics(BaseModel):
    """The fields beside `instances` are those of the default judge, if there is one."""

    service: str = "genrm"
    model_path: str | None = None
    num_gpus: int | None = None
    num_engines: int | None = None
    instances: dict[str, InstanceMetrics]


class Failure(BaseModel):
    error: str
    route_keys: list[str] | None = None


FAILURES = {
    400: "There is no route_key and no default judge. The keys are listed.",
    401: "The token is missing or wrong.",
    403: "The server has no token, and the request came through a web page.",
    404: "The route_key is unknown. The keys are listed.",
    413: "The body is too large.",
    422: "The body is not valid, or the judge cannot take it.",
    429: "The judge has too many requests. Try again later.",
    503: "The judge has no live engine.",
}


def openapi() -> dict[str, Any]:
    models = (GenerateRequest, GenerateResponse, Health, Metrics, Failure)
    references, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )

    def body(model: type[BaseModel]) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": references[model, "validation"]}}}

    def operation(summary: str, model: type[BaseModel], *failures: int) -> dict[str, Any]:
        responses = {str(status): {"description": FAILURES[status]} | body(Failure) for status in failures}
        return {"summary": summary, "responses": {"200": {"description": "Success."} | body(model)} | responses}

    generate = operation("Have a judge answer a chat.", GenerateResponse, *FAILURES)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Relax judges", "version": version("relax-genrm")},
        "paths": {
            "/generate": {"post": generate | {"requestBody": {"required": True} | body(GenerateRequest)}},
            "/health": {"get": operation("Whether each judge has a live engine.", Health, 401, 403)},
            "/metrics": {"get": operation("Each judge's size and counts.", Metrics, 401, 403)},
        },
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"token": []}],
    }
