# For NeMo Gym: makes Relax's gateway its policy. Of Gym's model servers, this one passes each rollout's id on, and
# that id is the rollout's key.
policy_model:
  responses_api_models:
    switchyard_model:
      entrypoint: app.py
      switchyard_base_url: http://127.0.0.1:8100/v1
      switchyard_model: policy
      session_id_headers: [x-api-key]
observability_enabled: true  # Without it, Gym's agents drop the id.
model_call_capture_dir: ${oc.env:PWD}/runs/gym-calls
model_endpoint_readiness_timeout_seconds: 0  # Relax starts after Gym.
