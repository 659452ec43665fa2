# `turing serve` on a CPU. This file has not been built. docs/serving.md shows how to run it.
FROM python:3.12-slim

COPY . /source
RUN pip install --no-cache-dir '/source[serve]' && rm -r /source && useradd --create-home turing
USER turing

EXPOSE 8000
HEALTHCHECK --start-period=2m \
  CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
# It refuses to start unless TURING_TOKEN is set, or --no-token is added.
ENTRYPOINT ["turing", "serve", "--model=/model", "--host=0.0.0.0"]
