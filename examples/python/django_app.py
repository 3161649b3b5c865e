"""A Django project in one file, with a limit on a view.

TIDEGATE_STORE=redis://127.0.0.1 gunicorn django_app:app --workers 2
"""

import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse, JsonResponse
from django.urls import path
from tidegate import Limiter
from tidegate.django import rate_limit

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1", "localhost"])


@rate_limit(Limiter("5/minute", name="django-example", store=os.environ["TIDEGATE_STORE"]))
def hello(request):
    return HttpResponse("hello\n")


def health(request):
    return JsonResponse({"ok": True})


urlpatterns = [path("", hello), path("health", health)]
app = get_wsgi_application()
