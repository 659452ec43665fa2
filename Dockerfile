# `turing serve` on a CPU. This file has not been built. docs/serving.md shows how to run it.
FROM python:3.12-slim

COPY . /source
RUN pip install --no-cache-dir '/source[serve]' && rm -r /source && useradd --create-home --uid 1000 turing
# By number, or Kubernetes cannot tell that it is not root.
USER 1000

EXPOSE 8000
HEALTHCHECK --start-period=2m \
  CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/ready')"]
# It refuses to start unless TURING_TOKEN is set, or --no-token is added.
ENTRYPOINT ["turing", "serve", "--model=/model", "--host=0.0.0.0"]
