"""TEMPORARY: the names' new places. Delete this file once nothing imports it."""

from ctxcert.rpc.addresses import DEFAULT_PORT as DEFAULT_PORT  # TEMPORARY
from ctxcert.rpc.addresses import checked_name as checked_name  # TEMPORARY
from ctxcert.rpc.addresses import join_address as join_address  # TEMPORARY
from ctxcert.rpc.addresses import normal_address as normal_address  # TEMPORARY
from ctxcert.rpc.addresses import split_address as split_address  # TEMPORARY
from ctxcert.rpc.constants import CLOCK_TOLERANCE_S as CLOCK_TOLERANCE_S  # TEMPORARY
from ctxcert.rpc.constants import SERVER_NAME as SERVER_NAME  # TEMPORARY
from ctxcert.rpc.constants import USER_KEY as USER_KEY  # TEMPORARY
from ctxcert.rpc.options import client_options as client_options  # TEMPORARY
from ctxcert.rpc.options import server_options as server_options  # TEMPORARY
from ctxcert.rpc.problems import OUTAGES as OUTAGES  # TEMPORARY
from ctxcert.rpc.problems import problems_of as problems_of  # TEMPORARY
