import pytest

from tests.service.cutover.event_topics import EventTopics


@pytest.fixture
def topics(broker, topic):
    return EventTopics(broker, topic)
