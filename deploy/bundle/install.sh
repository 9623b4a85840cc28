#!/bin/sh
# Installs or upgrades ctxcert from the wheels beside this script, without a network.
#
#   ./install.sh           into /opt/ctxcert, with a link in /usr/local/bin
#   ./install.sh FOLDER    into that folder, and nowhere else
#
# PYTHON names the interpreter, if it is not python@PYTHON@ on PATH.
set -eu
umask 022

fail() {
    echo "install.sh: $1" >&2
    exit 2
}

wheels=$(cd "$(dirname "$0")/wheels" && pwd)
folder=${1:-/opt/ctxcert}
python=${PYTHON:-python@PYTHON@}

case $folder in
    -*) fail "the only argument is the folder to install into; the default is /opt/ctxcert" ;;
esac
found=$("$python" -c 'import platform, sys; print("%d.%d" % sys.version_info[:2], sys.platform, platform.machine())') ||
    fail "this bundle needs Python @PYTHON@; install it, or set PYTHON to its path"
[ "$found" = "@PYTHON@ @SYSTEM@ @MACHINE@" ] ||
    fail "this bundle is for Python @PYTHON@ @SYSTEM@ @MACHINE@, and $python is $found"
mkdir -p "$folder" && [ -w "$folder" ] ||
    fail "cannot write to $folder; run this as root, or name another folder"
folder=$(cd "$folder" && pwd)
if [ "$folder" = /opt/ctxcert ] && [ -e /var/lib/dpkg/info/ctxcert.md5sums ]; then
    fail "/opt/ctxcert belongs to the Debian package; upgrade it with apt, or remove it first"
fi
if [ -e "$folder/pyvenv.cfg" ] && [ ! -d "$folder/lib/python@PYTHON@" ]; then
    fail "$folder was made with another version of Python; move it away first"
fi

# pip runs from its own wheel, since Debian's Python comes without it.
"$python" -m venv --without-pip "$folder"
pip=$(echo "$wheels"/pip-*.whl)/pip
"$folder/bin/python" -I "$pip" --isolated --disable-pip-version-check \
    install --quiet --no-index --no-deps --force-reinstall "$wheels"/*.whl
if [ $# -eq 0 ]; then
    ln -sf "$folder/bin/ctxcert" /usr/local/bin/ctxcert
fi
echo "Installed $("$folder/bin/ctxcert" --version) in $folder."
echo 'To set up a service, or to restart one on this version, run `ctxcert agent install` or `ctxcert aggregator install`.'
