"""The written files, as the platforms' own tools read them."""

import base64
import json
import os
import subprocess

import yaml

from tests.cli.deploy.hosts import tool


def output(*command, **env):
    env = {"PATH": os.environ["PATH"], "HOME": os.environ.get("HOME", "/"), **env}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compose(folder, **env):
    command = tool("docker-compose"), "-f", folder / "compose.yaml", "config", "--format=json"
    return json.loads(output(*command, **env).replace("$$", "$"))  # It prints a Compose file.


def compose_mounts(config, name):
    mounted = config["services"][name]["secrets"]
    return {each["target"]: config["secrets"][each["source"]]["file"] for each in mounted}


class Cluster:
    def __init__(self, folder):
        self.text = output(tool("kubectl"), "kustomize", folder)
        self.objects = list(yaml.safe_load_all(self.text))

    def all(self, kind):
        return {each["metadata"]["name"]: each for each in self.objects if each["kind"] == kind}

    def secret(self, name):
        data = self.all("Secret")[name]["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def env(self, pod):
        [container], env = pod["containers"], {}
        for source in container.get("envFrom", ()):
            env |= self.secret(source["secretRef"]["name"])
        for each in container["env"]:
            source = each.get("valueFrom", {}).get("secretKeyRef")
            env[each["name"]] = (
                self.secret(source["name"])[source["key"]] if source else each["value"]
            )
        return env

    def mounts(self, pod):
        """Each place, with the text of its file or the files of its folder."""
        volumes, found = {each["name"]: each for each in pod["volumes"]}, {}
        for mount in pod["containers"][0]["volumeMounts"]:
            match volumes.get(mount["name"]):
                case {"secret": {"secretName": name}}:
                    files = self.secret(name)
                case {"configMap": {"name": name}}:
                    files = self.all("ConfigMap")[name]["data"]
                case _:
                    continue
            found[mount["mountPath"]] = files[mount["subPath"]] if "subPath" in mount else files
        return found
