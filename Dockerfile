ARG BASE_IMAGE=python:3.14-slim

FROM $BASE_IMAGE AS build
# The PyTorch build to install. An empty value selects the default, which has CUDA and is several gigabytes larger.
ARG TORCH_BACKEND=cpu
# Comma-separated extras to install: encoders, msk.
ARG EXTRAS=
ENV UV_COMPILE_BYTECODE=1
WORKDIR /src
COPY . .
RUN python -m venv /opt/tools \
    && /opt/tools/bin/pip install --no-cache-dir --constraint constraints.txt uv \
    && python -m venv --without-pip /opt/liquid \
    && /opt/tools/bin/uv pip install --python /opt/liquid --constraints constraints.txt \
        ${TORCH_BACKEND:+"--torch-backend=$TORCH_BACKEND"} ".${EXTRAS:+[$EXTRAS]}" \
    && /opt/liquid/bin/python -I -m liquid_stream.shipping

FROM $BASE_IMAGE
COPY --from=build /opt/liquid /opt/liquid
RUN install -d -o 10001 -g 10001 /data
# The service writes only under /data, so the root file system can be read-only.
ENV PATH=/opt/liquid/bin:$PATH \
    HOME=/data \
    LIQUID_STATE_DIR=/data/state \
    LIQUID_HOST=0.0.0.0 \
    LIQUID_PORT=8000
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=1m CMD ["python", "-c", \
    "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['LIQUID_PORT'])); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["liquid-stream"]
CMD ["serve"]
