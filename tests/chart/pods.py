"""What a rendered pod would find when it ran."""

from pathlib import PurePath


def host_paths(pod):
    return {v["name"]: v["hostPath"]["path"] for v in pod["volumes"] if "hostPath" in v}


def file_named_by(variable, pod, objects):
    """The content of the file that a variable names, which must be in a mounted ConfigMap."""
    [container] = pod["containers"]
    [path] = (PurePath(item["value"]) for item in container["env"] if item["name"] == variable)
    [mount] = (m for m in container["volumeMounts"] if m["mountPath"] == str(path.parent))
    [name] = (v["configMap"]["name"] for v in pod["volumes"] if v["name"] == mount["name"])
    [data] = (item["data"] for item in objects.of("ConfigMap") if item["metadata"]["name"] == name)
    return data[path.name].encode()
