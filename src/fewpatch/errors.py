"""The exceptions that fewpatch raises on purpose. Each message gives the file, the cause and the remedy."""

import errno

DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class FewpatchError(Exception):
    """A failure that the user can act on, such as a full GPU. The command line prints it and exits with 1.

    Example:
        >>> try:
        ...     fewpatch.train("slides", "model.safetensors")
        ... except fewpatch.FewpatchError as error:
        ...     print(error)  # the file, the cause and the remedy
    """

    exit_code = 1


class InputError(FewpatchError):
    """The data, the settings or the output path cannot be used as given. The command line exits with 2.

    Example:
        >>> fewpatch.load_model("missing.safetensors")
        InputError: missing.safetensors: no such file. Give the file that `fewpatch train` wrote.
    """

    exit_code = 2
